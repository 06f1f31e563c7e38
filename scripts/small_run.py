"""Shrink any config to a few small steps that update any model, even a random one."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import PIL.Image

import rlmesh
from rlmesh.config.schema import ChatConfig, ClusterConfig, EvalConfig, RolloutConfig
from rlmesh.models.families import read_spec
from rlmesh.models.parallel_sizes import possible_ep, possible_tp

_SENTENCE = "The river rose in the night, and by morning the lower field was a lake. "
_ROWS = [{"prompt": text} for text in ("One", "Two plus two", _SENTENCE, _SENTENCE * 2)]


def share_of_even_ids(episode: rlmesh.Episode) -> float:
    """Reward the share of sampled tokens whose id is even, which varies for any model."""
    pairs = zip(episode.tokens, episode.logprobs, strict=True)
    return fmean(token % 2 == 0 for token, logprob in pairs if logprob is not None)


def noise_image(seed: int) -> PIL.Image.Image:
    """Return an image of random pixels, whose size depends on the seed too."""
    rng = np.random.default_rng(seed)
    height, width = rng.integers(16, 48, 2)
    return PIL.Image.fromarray(rng.integers(256, size=(height, width, 3), dtype=np.uint8))


def shrunk(config: rlmesh.Config, folder: Path) -> rlmesh.Config:
    """Return a config of three small steps on the model in `folder`.

    It keeps the kernels, the sampling settings and the update, and the layouts as far as that
    model allows.
    """
    # On policy the rest of RL's loss is 0 whatever the model does. The KL term moves.
    kl = 0.0 if config.algorithm.name == "distill" else config.algorithm.kl or 0.1
    small = replace(
        config,
        model=folder,
        task=rlmesh.Task(_ROWS, share_of_even_ids),
        steps=3,
        chat=ChatConfig(template=None),
        rollout=RolloutConfig(
            prompts=4,
            group_size=4,
            max_tokens=12,
            max_context=256,
            temperature=config.rollout.temperature,
            top_k=config.rollout.top_k,
            top_p=config.rollout.top_p,
        ),
        eval=EvalConfig(),
        algorithm=replace(config.algorithm, kl=kl),
        trainer=replace(config.trainer, microbatch_tokens=256),
        generator=replace(config.generator),
        reference=replace(config.reference, model=None, precision=None),
        cluster=ClusterConfig(),
    )
    spec = read_spec(folder, num_token_ids=0)
    if spec.vision is not None:
        rows = [
            _ROWS[row] | {"images": [noise_image(row + k) for k in range(num_images)]}
            for row, num_images in enumerate((1, 0, 2, 1))
        ]
        small.task = rlmesh.Task(rows, share_of_even_ids)
        small.chat = ChatConfig()
        small.rollout.max_context = min(4096, spec.max_positions)
    for role in (small.trainer, small.generator, small.reference):
        if role.tp > 1:  # take the nearest size that still shards the model
            sizes = possible_tp(spec)[1:] or [1]
            role.tp = min((abs(tp - role.tp), tp) for tp in sizes)[1]
        eps = possible_ep(spec, role.tp * getattr(role, "dp", 1))
        role.ep = role.ep and max(ep for ep in eps if ep <= role.ep)
    return small
