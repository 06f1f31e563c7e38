"""A task with a judge: write reviews that a larger model finds positive."""

import rlmesh

_THINGS = """restaurant hotel movie book phone laptop concert museum bakery airline gym bicycle
camera sofa podcast garden train cinema library cafe backpack mattress album theatre ferry printer
kettle zoo jacket beach lamp market""".split()
_REQUESTS = ("Write a one-sentence review of a {}.", "In one sentence, say how the {} was.")
_HELD_OUT = 8  # the last of the things appear only in the held-out rows
_QUESTION = """Review: "{completion}"

What is the sentiment of this review? Answer with one word."""


def _rows(things: list[str]) -> list[dict[str, str]]:
    return [{"prompt": request.format(thing)} for thing in things for request in _REQUESTS]


def is_positive(verdict: str) -> float | None:
    """Give 1 for "positive" and 0 for another sentiment, or None unless exactly one is named."""
    words = [word for word in ("positive", "neutral", "negative") if word in verdict.lower()]
    return float(words == ["positive"]) if len(words) == 1 else None


@rlmesh.register
def judged_reviews() -> rlmesh.Config:
    """SmolLM2-135M learns to write reviews that its judge, SmolLM2-360M, finds positive."""
    model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    judge = rlmesh.Judge(
        model, _QUESTION, is_positive, name="mood", system="Answer with one word.", max_tokens=4
    )
    task = rlmesh.Task(
        _rows(_THINGS[:-_HELD_OUT]),
        judge,
        eval_data=_rows(_THINGS[-_HELD_OUT:]),
        system="You are a critic.",
    )
    config = rlmesh.Config(model="HuggingFaceTB/SmolLM2-135M-Instruct", task=task, steps=6)
    config.rollout.prompts = 4
    config.rollout.max_tokens = 16
    config.rollout.max_context = 128
    config.trainer.lr = 5e-5
    return config
