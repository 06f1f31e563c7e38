"""On-policy distillation on short questions about everyday things, without a reward."""

import rlmesh

_THINGS = """bicycle candle hammer bridge garden kettle ladder mirror pencil river violin window
basket camera desert forest glacier harbour kite lantern market needle pillow rabbit saddle tractor
volcano wallet whale compass blanket castle dolphin feather guitar helmet library magnet museum
parrot rocket shovel spider telescope tent tiger tunnel wheel bakery bucket canoe clock drum farm
fountain horse lighthouse map penguin piano scarf spoon train turtle""".split()
_QUESTIONS = (
    "What is a {}?",
    "Describe a {} to a child.",
    "Where would I find a {}?",
    "Why might someone like a {}?",
    "Tell me a fact about a {}.",
    "What does a {} look like?",
    "Use the word '{}' in a sentence.",
    "Write a riddle about a {}.",
)
_HELD_OUT_THINGS = 8  # the last of the list appear only in the held-out rows


def _rows(things: list[str]) -> list[dict[str, str]]:
    return [{"prompt": question.format(thing)} for thing in things for question in _QUESTIONS]


@rlmesh.register
def distill_smollm2() -> rlmesh.Config:
    """SmolLM2-135M learns to answer as SmolLM2-360M does. Minutes on a CPU."""
    task = rlmesh.Task(
        _rows(_THINGS[:-_HELD_OUT_THINGS]),
        eval_data=_rows(_THINGS[-_HELD_OUT_THINGS:]),
        system="Answer in one short sentence.",
    )
    config = rlmesh.Config(model="HuggingFaceTB/SmolLM2-135M-Instruct", task=task, steps=16)
    config.algorithm.name = "distill"
    config.reference.model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.rollout.prompts = 16
    config.rollout.group_size = 1
    config.rollout.max_tokens = 16
    config.rollout.max_context = 128
    config.eval.temperature = 1.0
    config.trainer.lr = 5e-5
    config.trainer.schedule = "linear"
    return config
