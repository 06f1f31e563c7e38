"""vLLM's engine core, with rlmesh's model runner in place of vLLM's workers."""

from rlmesh.generator.platform import PlaceholderModel  # isort: skip

import json
import tempfile
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from vllm.config import CacheConfig, ModelConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.model_executor.models.registry import ModelRegistry
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.outputs import ModelRunnerOutput

from rlmesh.generator.cache_manager import HybridCacheManager, placeholder_spec
from rlmesh.generator.decode_ahead import DecodeAhead
from rlmesh.generator.drafter import Drafter
from rlmesh.generator.request_state import RequestState, draft_texts
from rlmesh.generator.runner import ModelRunner
from rlmesh.generator.state_slots import StateSlots
from rlmesh.generator.types import Chunk, Limits

_ARCHITECTURE = "PlaceholderForCausalLM"


def start_engine(runner: ModelRunner, states: dict[str, RequestState]) -> EngineCore:
    """Start an engine on `runner`. The caller keeps each request's state in `states`, by its id."""
    limits = runner.limits
    layout = runner.layout
    slots = StateSlots(limits.num_state_slots, limits.page_size) if layout.has_states else None
    make_executor = partial(_RunnerExecutor, runner=runner, states=states, state_slots=slots)
    engine = EngineCore(_engine_config(limits), make_executor, log_stats=False)
    engine.scheduler.num_lookahead_tokens = limits.lookahead_tokens
    if not layout.is_plain:
        engine.scheduler.kv_cache_manager = HybridCacheManager(limits, layout.pool_windows, slots)
    return engine


class _RunnerExecutor(Executor):
    """Turns the scheduler's output into chunks for the model runner.

    The scheduler never hears of drafts, whose keys go to the pages that it reserves ahead. It
    caches a page only once sampled tokens have filled it, and so overwritten any rejected ones.
    """

    supported_tasks = ("generate",)

    def __init__(
        self,
        vllm_config: VllmConfig,
        runner: ModelRunner,
        states: dict[str, RequestState],
        state_slots: StateSlots | None,
    ) -> None:
        self._runner = runner
        self._limits = runner.limits
        self._states = states
        self._state_slots = state_slots
        self._decode_ahead = DecodeAhead(runner)
        self._drafter = None  # with multi-step decoding, the device finds the drafts
        if self._limits.draft_tokens and not self._limits.decode_steps:
            self._drafter = Drafter(self._limits, runner.decoder.spec)
        super().__init__(vllm_config)

    def _init_executor(self) -> None:
        # The runner owns the KV cache. vLLM only allocates its pages, and sees it as one layer.
        self._cache_spec = placeholder_spec(self._limits.page_size)

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        return [{"cache": self._cache_spec}]

    def determine_available_memory(self) -> list[int]:
        limits = self._limits
        if not self._runner.layout.is_plain:
            limits = replace(limits, cache_tokens=0)  # the manager of these pages is replaced
        return [limits.num_pages() * self._cache_spec.page_size_bytes]

    def collective_rpc(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Do nothing. vLLM calls its workers' methods by name through here, and there are none."""
        return []

    def check_health(self) -> None:
        """Do nothing. The runner is in this process, and reports a failure by raising."""

    def execute_model(self, scheduled: SchedulerOutput, non_block: bool = False) -> Future[Any]:
        """Return the scheduled requests' next tokens, and start to decode those that follow."""
        starts = self._update_pages(scheduled)
        num_tokens = scheduled.num_scheduled_tokens
        states = {request_id: self._states[request_id] for request_id in num_tokens}
        self._prefill(
            [
                (state, chunk)
                for request_id, state in states.items()
                if state.pending is None and state.decoding_row is None
                for chunk in self._chunks(request_id, starts[request_id], num_tokens[request_id])
            ]
        )
        # After a full step more prompts are waiting. It is faster to prefill those first, and then
        # to decode all together.
        is_full = scheduled.total_num_scheduled_tokens >= self._limits.max_step_tokens
        if self._limits.decode_steps and not is_full:
            self._decode_ahead.continue_with(list(states.values()))
        else:
            self._decode_ahead.finish()

        sampled = {request_id: state.commit_pending() for request_id, state in states.items()}
        indices = {request_id: index for index, request_id in enumerate(sampled)}
        output: Future[Any] = Future()
        output.set_result(ModelRunnerOutput(list(sampled), indices, list(sampled.values())))
        return output

    def _update_pages(self, scheduled: SchedulerOutput) -> dict[str, int]:
        """Record newly allocated pages, and return the position at which each request resumes."""
        starts = {}
        for new in scheduled.scheduled_new_reqs:
            self._states[new.req_id].page_tables = [list(pages) for pages in new.block_ids]
            starts[new.req_id] = new.num_computed_tokens
        cached = scheduled.scheduled_cached_reqs
        for request_id, new_pages, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            state = self._states[request_id]
            starts[request_id] = start
            if request_id in cached.resumed_req_ids:
                # It was preempted, and its old pages may belong to another request now.
                state.page_tables = [[] for _ in state.page_tables]
                state.discard_pending()
            if new_pages:
                for page_table, pages in zip(state.page_tables, new_pages, strict=True):
                    page_table += pages
        return starts

    def _chunks(self, request_id: str, start: int, num_tokens: int) -> list[Chunk]:
        """Return a request's scheduled tokens, cut wherever they leave a snapshot of its state."""
        state = self._states[request_id]
        if self._state_slots is None:
            return [state.chunk(start, num_tokens)]
        chunks = []
        for segment in self._state_slots.segments(request_id):
            state.state_slot = segment.destination
            chunk = state.chunk(segment.start, segment.end - segment.start)
            chunks.append(chunk._replace(state_source=segment.source))
        return chunks

    def _prefill(self, batch: list[tuple[RequestState, Chunk]]) -> None:
        """Run the chunks, and leave pending tokens with each request whose chunk is its last."""
        if not batch:
            return
        chunks = [chunk for _, chunk in batch]
        sampling = {index: state for index, (state, chunk) in enumerate(batch) if chunk.num_samples}
        states = list(sampling.values())
        all_drafts: list[list[int]] = [[] for _ in states]
        if self._drafter:
            max_drafts = [len(state.unused_uniforms) - 1 for state in states]
            all_drafts = self._drafter.propose(draft_texts(states), max_drafts)
        for (index, state), drafts in zip(sampling.items(), all_drafts, strict=True):
            if drafts:
                chunks[index] = state.with_drafts(chunks[index], drafts)

        output = self._runner.prefill(chunks)
        row = 0
        next_tokens = []
        for state, drafts in zip(states, all_drafts, strict=True):
            state.accept(output.select(np.s_[row : row + len(drafts) + 1]), drafts)
            next_tokens.append(output.tokens[row])
            row += len(drafts) + 1
            if not state.logprobs:
                self._drop_pages_before_windows(state)
        if self._drafter:
            self._drafter.learn(next_tokens)

    def _drop_pages_before_windows(self, state: RequestState) -> None:
        """Null the entries that a prefix hit of the whole prompt would have left null.

        The first sample of a group then has the page tables of the others, which is how decoding
        finds their shared prefix.
        """
        page_size = self._limits.page_size
        hit_length = (len(state.request.prompt) - 1) // page_size * page_size
        for window, pages in zip(self._runner.layout.pool_windows, state.page_tables, strict=True):
            if window:
                num_skipped = max(hit_length - window + 1, 0) // page_size
                pages[:num_skipped] = [0] * num_skipped


class _MultiStepScheduler(Scheduler):
    """vLLM's scheduler, made to accept several sampled tokens from one step."""

    def _update_request_with_output(self, request: Any, new_token_ids: list[int]) -> Any:
        """Append the tokens up to the request's end at once, where vLLM goes token by token."""
        kept = new_token_ids[: request.max_tokens - request.num_output_tokens]
        for end_token in request.sampling_params.stop_token_ids:
            if end_token in kept:
                del kept[kept.index(end_token) + 1 :]
        request.append_output_token_ids(kept)
        request.num_computed_tokens += len(kept) - 1  # all but the last went through the model
        return kept, check_stop(request, self.max_model_len)


def _engine_config(limits: Limits) -> VllmConfig:
    """Build vLLM's config, around a placeholder model that is never loaded."""
    ModelRegistry.register_model(_ARCHITECTURE, PlaceholderModel)
    hf_config = {
        "model_type": "llama",
        "architectures": [_ARCHITECTURE],
        "max_position_embeddings": limits.max_positions,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(hf_config))
        return VllmConfig(
            model_config=ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True),
            cache_config=CacheConfig(block_size=limits.page_size, enable_prefix_caching=True),
            parallel_config=ParallelConfig(
                distributed_executor_backend=_RunnerExecutor, worker_cls="none"
            ),
            scheduler_config=SchedulerConfig(
                max_model_len=limits.max_positions,
                is_encoder_decoder=False,
                max_num_batched_tokens=limits.max_step_tokens,
                max_num_seqs=min(limits.max_sequences, limits.max_step_tokens),
                enable_chunked_prefill=True,
                async_scheduling=False,
                scheduler_cls=_MultiStepScheduler,
            ),
        )
