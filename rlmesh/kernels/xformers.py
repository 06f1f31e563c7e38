"""xformers' memory-efficient attention, which adds in its own order: not the generator's bits."""

import ctypes
from functools import cache
from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmesh.errors import ConfigError
from rlmesh.kernels.metadata import AttentionMetadata, take_rows

_RUNTIME = "nvidia-cuda-runtime-cu12"


def check_installed() -> None:
    try:
        for package in ("xformers", _RUNTIME):
            metadata.distribution(package)
    except metadata.PackageNotFoundError:
        raise ConfigError(
            "attention='xformers' needs the extra: uv sync --extra xformers"
        ) from None


@cache
def _operations() -> Any:
    # Its wheel is built for CUDA 12, whose runtime torch does not bring.
    runtime = metadata.distribution(_RUNTIME).locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")
    ctypes.CDLL(str(runtime))
    from xformers.ops import fmha

    return fmha


class Sequences(NamedTuple):
    """A trainer's layout, in which each span has a copy of all the keys that it reads."""

    key_rows: Tensor
    mask: Any

    @staticmethod
    def of(layout: AttentionMetadata) -> "Sequences":
        assert layout.page_size == 1
        starts = layout.positions[[first for first, _, _ in layout.spans]].tolist()
        queries = [count for _, count, _ in layout.spans]
        keys = [start + count for start, count in zip(starts, queries, strict=True)]
        rows = [layout.pages[at : at + n] for (_, _, at), n in zip(layout.spans, keys, strict=True)]
        masks = _operations().attn_bias.BlockDiagonalMask
        mask = masks.from_seqlens(queries, keys, device=layout.pages.device)
        return Sequences(torch.cat(rows).long(), mask.make_causal_from_bottomright())


def attention(q: Tensor, k: Tensor, v: Tensor, sequences: Sequences, scale: float) -> Tensor:
    """As `attention.attention`. Its backward pass needs a key head for each query head."""
    group = q.shape[1] // k.shape[1]
    k, v = (take_rows(x, sequences.key_rows) for x in (k, v))
    k, v = (x[None, :, :, None].expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    attend = _operations().memory_efficient_attention
    return attend(q[None], k, v, sequences.mask, scale=scale)[0]
