"""Rollouts of a policy that writes given texts, scored in real worker processes."""

import asyncio
from contextlib import closing

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import ChatConfig, RolloutConfig
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.rollout.episodes import RngStream, Rollout
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split
from rlmesh.workers.pool import Pool
from scripts.random_models import save_tokenizer
from tests import tiny


def chat_format(folder):
    save_tokenizer(folder)
    return ChatFormat(load_tokenizer(folder), ChatConfig(), folder)


def rollout(chat, task, answers, **settings):
    """A group for each row. Each answer is a text, or a list with one for each turn."""

    async def sample(request):
        *_, episode, turn = request.noise_key
        text = answers[episode] if isinstance(answers[episode], str) else answers[episode][turn]
        return tiny.output(chat.tokenizer.encode(f"{text}<|end|>", add_special_tokens=False))

    split = Split.open(task, "task", held_out=False)
    prompts = list(PromptDataset(split, 0, chat, 4000).in_order())
    config = RolloutConfig(max_context=5000, **settings)
    groups = tiny.request_groups(sample)
    with closing(Pool(config.reward_timeout_s, 2)) as pool:
        sampler = Rollout(groups, {0: split}, chat, pool, config, 0, RngStream.TRAIN, 1, None, 7)
        return asyncio.run(sampler.run(prompts, len(answers)))


def totals(episodes):
    return [episode.reward for episode in episodes]
