"""The quickstart's task: answer with one field of a sentence, and nothing else."""

import random

import rlmesh

NAMES = """Alice Ben Clara David Emma Frank Grace Henry Iris Jack Kate Leo Maria Noah Olivia Paul
Rosa Sam Tina Victor Wendy Adam Bella Chris Diana Eric Fiona George Helen Ivan Julia
Kevin""".split()
_CITIES = """Paris London Rome Berlin Madrid Tokyo Cairo Sydney Boston Dublin Vienna Moscow Athens
Toronto Chicago Delhi Lisbon Oslo Prague Seattle Denver Miami Dallas Milan Geneva Warsaw Seoul
Lima Houston Munich Venice Nairobi""".split()
_JOBS = """teacher doctor nurse farmer lawyer pilot chef baker driver painter singer writer dentist
judge tailor sailor dancer banker coach poet guard clerk builder plumber barber chemist butcher
florist waiter soldier reporter designer""".split()
_PROMPT = """Sentence: "{name} is a {job} and lives in {city}."
What is the {field} in the sentence?"""
HELD_OUT_WORDS = 8  # the last of each list appear only in the held-out rows


def questions(count: int, words: slice) -> list[dict[str, str]]:
    """Return questions about made-up people, built from that slice of each list of words."""
    rng = random.Random(0)
    rows = []
    for field in ["city", "name"] * (count // 2):
        lists = {"name": NAMES, "city": _CITIES, "job": _JOBS}
        person = {key: rng.choice(options[words]) for key, options in lists.items()}
        rows.append({"prompt": _PROMPT.format(field=field, **person), "answer": person[field]})
    return rows


def partial_credit(completion: str, answer: str) -> float:
    """Give half for starting with the answer, and half for the share of the text that it fills."""
    text = completion.strip()
    if answer not in text:
        return 0.0
    return (text.startswith(answer) + len(answer) / len(text)) / 2


@rlmesh.register
def quickstart() -> rlmesh.Config:
    """SmolLM2-135M learns to answer with one field of a sentence. Minutes on a laptop's CPU."""
    task = rlmesh.Task(
        questions(512, slice(-HELD_OUT_WORDS)),
        reward=partial_credit,
        eval_data=questions(64, slice(-HELD_OUT_WORDS, None)),
        eval_reward=rlmesh.rewards.exact_match,
        system="Answer with one word.",
    )
    config = rlmesh.Config(model="HuggingFaceTB/SmolLM2-135M-Instruct", task=task, steps=10)
    config.rollout.prompts = 4
    config.rollout.max_tokens = 8
    config.rollout.max_context = 256
    config.algorithm.kl = 0.01
    config.trainer.lr = 5e-5
    return config


@rlmesh.register
def distill_smollm2() -> rlmesh.Config:
    """SmolLM2-135M learns the same from SmolLM2-360M, without a reward. Minutes on a CPU."""
    config = quickstart()
    config.task.reward = None  # only the held-out rows are scored
    config.algorithm.name = "distill"
    config.algorithm.kl = 0
    config.reference.model = "HuggingFaceTB/SmolLM2-360M-Instruct"
    config.steps = 24
    config.rollout.prompts = 8
    config.rollout.group_size = 4
    config.trainer.schedule = "linear"
    config.eval.temperature = 1.0
    config.eval.samples = 4
    return config
