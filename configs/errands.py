"""A game in a stateful environment: buy what is on a list, one item a turn."""

import random
from typing import Any

import rlmesh

_GOODS = """milk bread eggs rice cheese butter apples sugar coffee tea salt flour honey beans pasta
onions lemons fish chicken juice soap carrots pepper oil jam soup nuts corn beef grapes yogurt
bananas tomatoes potatoes cream bacon oranges garlic cake water""".split()
_HELD_OUT_GOODS = 10  # the last appear only in the held-out rows
_LIST_LENGTH = 2


class Shop:
    """Sells what is on the list, to a customer who says its name and nothing else."""

    def __init__(self, wanted: list[str]) -> None:
        self.missing = list(wanted)
        self.cart: list[str] = []
        self.clarity = 0.0  # how near the requests have come to naming a missing item, in all

    def __call__(self, request: str) -> str:
        """Serve one request, and return the shopkeeper's answer."""
        text = request.strip().rstrip(".").lower()
        named = [item for item in self.missing if item in text]
        if len(named) == 1:  # with credit for both, the model settles on reading out the list
            self.clarity += (text.startswith(named[0]) + len(named[0]) / len(text)) / 2
        if text not in self.missing:
            return f"Sorry? You still need {' and '.join(self.missing)}. What do you buy?"
        self.missing.remove(text)
        self.cart.append(text)
        return f"Here you are. You still need {' and '.join(self.missing)}. What do you buy?"


async def shop_for_the_list(chat: "rlmesh.Conversation", environment: Any) -> list[str]:
    """Give the model one turn for each item, and return the cart."""
    answer = None
    for _ in range(_LIST_LENGTH):
        answer = await environment(await chat.send(answer))
    return await environment.cart


def clarity(environment: Shop) -> float:
    """Give partial credit for each request that holds one missing item among other words."""
    return environment.clarity / _LIST_LENGTH


def bought_all(environment: Shop) -> float:
    """Give 1 if nothing on the list is missing."""
    return float(not environment.missing)


def _rows(count: int, goods: list[str]) -> list[dict[str, Any]]:
    rng = random.Random(0)
    lists = [rng.sample(goods, _LIST_LENGTH) for _ in range(count)]
    return [
        {"prompt": f"You need {' and '.join(wanted)}. What do you buy first?", "wanted": wanted}
        for wanted in lists
    ]


@rlmesh.register
def shopping() -> rlmesh.Config:
    """SmolLM2-135M learns to buy a list in a shop that keeps its cart. Minutes on a CPU."""
    task = rlmesh.Task(
        _rows(512, _GOODS[:-_HELD_OUT_GOODS]),
        reward=[clarity, (bought_all, 0.5)],
        eval_data=_rows(48, _GOODS[-_HELD_OUT_GOODS:]),
        eval_reward=bought_all,
        system="Answer with one word.",
        environment=Shop,
        episode=shop_for_the_list,
    )
    config = rlmesh.Config(model="HuggingFaceTB/SmolLM2-135M-Instruct", task=task, steps=30)
    config.rollout.prompts = 4
    config.rollout.max_tokens = 6
    config.rollout.max_context = 128
    config.trainer.lr = 5e-5
    return config
