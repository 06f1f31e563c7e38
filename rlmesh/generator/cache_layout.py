"""The tensors that the layers cache on a generator's rank, and the pools that they fall into."""

from math import prod

import torch
from torch import Tensor

from rlmesh.generator.types import Limits
from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.block import StateCache, TokenCache

_TensorSpec = tuple[tuple[int, ...], torch.dtype]


class CacheLayout:
    """The layers with one window form a pool: they have the same pages, each in its own tensors.

    The decoder's weights need not be allocated, so the planner measures what the runner allocates.
    """

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self._caches = decoder.cache_specs()
        self._dtype = decoder.kernels.dtype
        self._limits = limits
        self.has_states = any(isinstance(cache, StateCache) for cache in self._caches)
        windows = {cache.window for cache in self._caches if isinstance(cache, TokenCache)}
        # A window that no sequence outgrows is full attention.
        freeing = {window: window if window < limits.max_context else 0 for window in windows}
        self.pool_windows = sorted(set(freeing.values())) or [0]  # 0 is full attention
        self.pool_by_window = {
            window: self.pool_windows.index(freeing[window]) for window in sorted(windows)
        }

    @property
    def is_plain(self) -> bool:
        """Whether all layers keep all tokens, and nothing else."""
        return self.pool_windows == [0] and not self.has_states

    @property
    def num_bytes(self) -> int:
        tensors = [tensor for cache in self._caches for tensor in self._tensors(cache)]
        return sum(prod(shape) * dtype.itemsize for shape, dtype in tensors)

    def allocate(self, device: torch.device) -> list[tuple[Tensor, ...]]:
        """Return each layer's tensors [slots, ...], uninitialised."""
        return [
            tuple(
                torch.empty(shape, dtype=dtype, device=device)
                for shape, dtype in self._tensors(cache)
            )
            for cache in self._caches
        ]

    def _tensors(self, cache: TokenCache | StateCache | None) -> list[_TensorSpec]:
        limits = self._limits
        if cache is None:
            return []
        if isinstance(cache, StateCache):
            shapes = [(limits.num_state_slots, *shape) for shape in cache.shapes]
            return list(zip(shapes, cache.dtypes, strict=True))
        window = self.pool_windows[self.pool_by_window[cache.window]]
        num_slots = limits.num_pages(window) * limits.page_size
        return [((num_slots, *shape), self._dtype) for shape in cache.shapes]
