"""xformers' memory-efficient attention. It sums in its own order, so it is not exact."""

import ctypes
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rlmesh.errors import ConfigError
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.ordered import gather_rows

_CUDA_RUNTIME = "nvidia-cuda-runtime-cu12"


def check_installed() -> None:
    """Raise ConfigError unless the xformers extra is installed."""
    try:
        for package in ("xformers", _CUDA_RUNTIME):
            distribution(package)
    except PackageNotFoundError:
        raise ConfigError(
            "attention='xformers' needs the extra: uv sync --extra xformers"
        ) from None


@cache
def _import_fmha() -> Any:
    # Its wheel is built for CUDA 12, whose runtime torch does not bring.
    runtime = distribution(_CUDA_RUNTIME).locate_file("nvidia/cuda_runtime/lib/libcudart.so.12")
    ctypes.CDLL(str(runtime))
    from xformers.ops import fmha

    return fmha


class XformersMetadata(NamedTuple):
    """A training batch as separate sequences, each with its own copy of the keys that it reads."""

    key_rows: Tensor  # rows of k and v, for one sequence after another
    mask: Any  # xformers' block-diagonal causal mask

    @staticmethod
    def of(metadata: AttentionMetadata) -> "XformersMetadata":
        """Convert a trainer's metadata. A paged KV cache is not supported."""
        assert metadata.page_size == 1
        first_tokens = [first_token for first_token, _, _ in metadata.spans]
        starts = metadata.positions[first_tokens].tolist()
        query_lens = []
        key_lens = []
        key_rows = []
        for start, (_, num_tokens, page_start) in zip(starts, metadata.spans, strict=True):
            num_keys = start + num_tokens
            query_lens.append(num_tokens)
            key_lens.append(num_keys)
            key_rows.append(metadata.pages[page_start : page_start + num_keys])
        mask_class = _import_fmha().attn_bias.BlockDiagonalMask
        mask = mask_class.from_seqlens(query_lens, key_lens, device=metadata.pages.device)
        return XformersMetadata(torch.cat(key_rows).long(), mask.make_causal_from_bottomright())


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    metadata: XformersMetadata,
    scale: float,
    window: int = 0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from q [T, H, head_dim] to k and v [rows, KV, head_dim] with xformers.

    A model with sinks is refused when its kernels are chosen.
    """
    assert sinks is None
    mask = metadata.mask
    if window:
        mask = mask.make_local_attention_from_bottomright(window)
    num_queries_per_kv = q.shape[1] // k.shape[1]

    def repeat_kv(x: Tensor) -> Tensor:
        """Give each query head a KV head of its own, which xformers' backward pass needs."""
        x = gather_rows(x, metadata.key_rows)[None, :, :, None]
        return x.expand(-1, -1, -1, num_queries_per_kv, -1).flatten(2, 3)  # [1, keys, H, head_dim]

    fmha = _import_fmha()
    out = fmha.memory_efficient_attention(q[None], repeat_kv(k), repeat_kv(v), mask, scale=scale)
    return out[0]
