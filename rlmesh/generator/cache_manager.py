"""The scheduler's cache manager for a model with sliding windows or recurrent states.

vLLM's hybrid manager draws all layers' pages from one pool, so it pads them to one size, and makes
a page as large as a state. Here each window has a pool of its own, which one of vLLM's managers
looks after, and the states have `StateSlots`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheBlocks
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import FullAttentionSpec, SlidingWindowSpec
from vllm.v1.request import Request, RequestStatus

from rlmesh.generator.state_slots import StateSlots
from rlmesh.generator.types import Limits

# A shorter prefix of several prompts is not worth the forward pass that its snapshot takes.
_MIN_JUNCTION_PAGES = 4


def placeholder_spec(page_size: int, window: int = 0) -> Any:
    """Describe pages to vLLM, which allocates them and never sees what they hold."""
    sizes = {"block_size": page_size, "num_kv_heads": 1, "head_size": 1, "dtype": torch.bfloat16}
    if window:
        return SlidingWindowSpec(**sizes, sliding_window=window)
    return FullAttentionSpec(**sizes)


class _WindowManager(SlidingWindowManager):
    """vLLM's manager of a window's pages, made to keep those that a next turn will look for."""

    def get_num_skipped_tokens(self, num_computed_tokens: int) -> int:
        """Keep the window before the last whole page's end, which is where a prefix hit ends."""
        page_start = num_computed_tokens // self.block_size * self.block_size
        return super().get_num_skipped_tokens(page_start)

    def remove_skipped_blocks(
        self, request_id: str, processed_computed_tokens: int, num_prompt_tokens: int
    ) -> None:
        """Free the pages that have left the window. Those of sampled tokens are reused first.

        Nothing will look for them, and they would push waiting episodes out of the prefix cache.
        """
        blocks = self.req_to_blocks[request_id]
        num_skipped = self.get_num_skipped_tokens(processed_computed_tokens) // self.block_size
        for index in reversed(range(num_prompt_tokens // self.block_size, num_skipped)):
            if blocks[index].is_null:
                break
            if blocks[index].ref_cnt == 1:
                self.block_pool.evict_blocks({blocks[index].block_id})
        super().remove_skipped_blocks(request_id, processed_computed_tokens)


class HybridCacheManager:
    """The part of vLLM's `KVCacheManager` that its scheduler calls, over several pools.

    There is a page table for each of `windows`, in which 0 stands for full attention.
    """

    def __init__(self, limits: Limits, windows: Sequence[int], states: StateSlots | None) -> None:
        self._limits = limits
        self._windows = windows
        self._states = states
        self._was_short = False  # a request found no room in the latest step
        self.managers = [_page_manager(limits, window) for window in windows]
        self.empty_kv_cache_blocks = KVCacheBlocks(tuple(() for _ in windows))

    @property
    def usage(self) -> float:
        """The share of full attention's pages that is in use, or 1 if any pool was just short.

        A sequence's windows and states stop growing, and their pools are planned with little to
        spare. So how much of them is in use says nothing of whether more will be needed.
        """
        if self._was_short:
            return 1.0
        if 0 not in self._windows:
            return 0.0
        return self.managers[self._windows.index(0)].block_pool.get_usage()

    def new_step_starts(self) -> None:
        self._was_short = False
        if self._states:
            self._states.start_step()

    def get_computed_blocks(self, request: Request) -> tuple[KVCacheBlocks, int, int]:
        """Find the longest prefix of the request that every pool has.

        Returns its pages, its length, and the position at which the request parts from a running
        one, if that deserves a snapshot of the state, or else 0.
        """
        page_size = self._limits.page_size
        blocks, length = self._find_pages(request, request.num_tokens - 1)
        if not self._states:
            return blocks, length, 0
        is_in_use = length > 0 and blocks.blocks[0][-1].ref_cnt > 0
        junction = length if is_in_use else 0
        while (state_length := self._states.longest_hit(request.block_hashes, length)) < length:
            blocks, length = self._find_pages(request, state_length)
        is_worthwhile = junction >= length + _MIN_JUNCTION_PAGES * page_size
        return blocks, length, junction if is_worthwhile else 0

    def allocate_slots(
        self,
        request: Request,
        num_new_tokens: int,
        num_new_computed_tokens: int = 0,
        new_computed_blocks: KVCacheBlocks | None = None,
        num_lookahead_tokens: int = 0,
        **unused_features: Any,
    ) -> KVCacheBlocks | None:
        """Return new pages for a step's tokens, or take none and return None if a pool is short."""
        request_id = request.request_id
        start = request.num_computed_tokens + num_new_computed_tokens
        end = start + num_new_tokens
        reserved_end = min(end + num_lookahead_tokens, self._limits.max_positions)
        if request.status == RequestStatus.RUNNING:
            for manager in self.managers:
                manager.remove_skipped_blocks(request_id, start, request.num_prompt_tokens)
            fits = all(_has_room(m, request_id, (), start, reserved_end) for m in self.managers)
        else:
            hits = new_computed_blocks or self.empty_kv_cache_blocks
            fits = self._admit(request, hits, start, num_lookahead_tokens)
        if not fits:
            self._was_short = True
            return None

        new_blocks = []
        for manager in self.managers:
            new_blocks.append(manager.allocate_new_blocks(request_id, reserved_end, end))
            manager.cache_blocks(request, end)
        if self._states:
            self._states.schedule(request_id, start, end)
        return KVCacheBlocks(tuple(new_blocks))

    def get_blocks(self, request_id: str) -> KVCacheBlocks:
        return KVCacheBlocks(tuple(manager.req_to_blocks[request_id] for manager in self.managers))

    def free(self, request: Request) -> None:
        for manager in self.managers:
            manager.free(request.request_id)
        if self._states:
            self._states.free(request.request_id)

    def get_num_common_prefix_blocks(self, running_request_id: str) -> list[int]:
        """Report none. The runner finds shared prefixes in the page tables."""
        return [0] * len(self.managers)

    def take_kv_cache_block_copies(self) -> tuple[list[Any], list[Any]]:
        """Report none. Only whole pages are shared, so no page is copied."""
        return [], []

    def take_new_block_ids(self) -> list[int]:
        """Report none. No page needs to be zeroed, as no slot is read before it is written."""
        return []

    def estimate_cached_tokens(self, request: Request) -> int:
        """Report none. This is for vLLM's statistics, which nothing reads."""
        return 0

    def take_events(self) -> list[Any]:
        """Report none. Nothing subscribes to the cache's events."""
        return []

    def _find_pages(self, request: Request, max_length: int) -> tuple[KVCacheBlocks, int]:
        """Return the pages and the length of the longest prefix that every pool of pages has."""
        page_size = self._limits.page_size
        length = max_length // page_size * page_size
        hits: list[Any] = []
        while len(hits) < len(self.managers):
            manager = self.managers[len(hits)]
            (blocks,), hit_length = manager.find_longest_cache_hit(
                request.block_hashes,
                length,
                kv_cache_group_ids=[0],
                block_pool=manager.block_pool,
                kv_cache_spec=manager.kv_cache_spec,
                drop_eagle_block=False,
                alignment_tokens=page_size,
            )
            if hits and hit_length < length:
                hits = []  # a window's hit does not imply a shorter one, so all look again
            else:
                hits.append(blocks)
            length = hit_length
        return KVCacheBlocks(tuple(hits)), length

    def _admit(
        self, request: Request, hits: KVCacheBlocks, start: int, num_lookahead_tokens: int
    ) -> bool:
        """Give a waiting request its cached prefix, if there is room for the rest of its tokens."""
        limits = self._limits
        request_id = request.request_id
        for window, manager, blocks in zip(self._windows, self.managers, hits.blocks, strict=True):
            end = request.num_tokens
            if window:  # its pages are freed from one chunk to the next
                end = min(end, start + limits.max_step_tokens)
            reserved_end = min(end + num_lookahead_tokens, limits.max_positions)
            if not _has_room(manager, request_id, blocks, start, reserved_end):
                return False
        if self._states and not self._states.admit(
            request_id,
            request.block_hashes,
            start,
            request.num_prompt_tokens,
            junction=request.shared_prefix_boundary,
        ):
            return False
        for manager, blocks in zip(self.managers, hits.blocks, strict=True):
            manager.add_local_computed_blocks(request_id, blocks, start, 0)
        return True


def _page_manager(limits: Limits, window: int) -> Any:
    """Return vLLM's manager for this window, with a new pool."""
    page_size = limits.page_size
    manager_class = _WindowManager if window else FullAttentionManager
    return manager_class(
        placeholder_spec(page_size, window),
        block_pool=BlockPool(
            limits.num_pages(window), enable_caching=True, hash_block_size=page_size
        ),
        enable_caching=True,
        kv_cache_group_id=0,
        scheduler_block_size=page_size,
    )


def _has_room(manager: Any, request_id: str, hits: Sequence[Any], start: int, end: int) -> bool:
    """Tell whether the manager's pool has the pages for a request's positions up to `end`."""
    num_needed = manager.get_num_blocks_to_allocate(
        request_id,
        num_tokens=end,
        new_computed_blocks=hits,
        total_computed_tokens=start,
        num_local_computed_tokens=start,
        num_tokens_main_model=end,
    )
    return num_needed <= manager.block_pool.get_num_free_blocks()
