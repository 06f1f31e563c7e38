"""vLLM's engine core, with rlmesh's model runner in place of vLLM's workers."""

from rlmesh.generator.platform import PlaceholderModel  # isort: skip

import json
import tempfile
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from vllm.config import CacheConfig, ModelConfig, ParallelConfig, SchedulerConfig, VllmConfig
from vllm.model_executor.models.registry import ModelRegistry
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor.abstract import Executor
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.outputs import ModelRunnerOutput

from rlmesh.generator.decoding import DecodeLoop
from rlmesh.generator.request_state import RequestState
from rlmesh.generator.runner import ModelRunner
from rlmesh.generator.types import Chunk, Limits

_ARCHITECTURE = "PlaceholderForCausalLM"


def start_engine(runner: ModelRunner, states: dict[str, RequestState]) -> EngineCore:
    """Start an engine on `runner`. The caller keeps each request's state in `states`, by its id."""
    make_executor = partial(_RunnerExecutor, runner=runner, states=states)
    engine = EngineCore(_engine_config(runner.limits), make_executor, log_stats=False)
    # Reserve pages both for the tokens that a step returns and for those that it starts to decode.
    engine.scheduler.num_lookahead_tokens = max(2 * runner.limits.decode_steps - 1, 0)
    return engine


class _RunnerExecutor(Executor):
    """Turns the scheduler's output into chunks for the model runner.

    A step ends by starting to decode its sequences' next tokens, so that the device samples while
    the scheduler's Python runs. No later schedule can make those tokens wrong, because each
    depends on its own sequence alone.
    """

    supported_tasks = ("generate",)

    def __init__(
        self, vllm_config: VllmConfig, runner: ModelRunner, states: dict[str, RequestState]
    ) -> None:
        self._runner = runner
        self._limits = runner.limits
        self._states = states
        self._in_flight: tuple[list[RequestState], DecodeLoop] | None = None
        super().__init__(vllm_config)

    def _init_executor(self) -> None:
        # The runner owns the KV cache. vLLM only allocates its pages, and sees it as one layer.
        self._cache_spec = FullAttentionSpec(
            block_size=self._limits.page_size, num_kv_heads=1, head_size=1, dtype=torch.bfloat16
        )

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        return [{"cache": self._cache_spec}]

    def determine_available_memory(self) -> list[int]:
        return [self._limits.num_pages * self._cache_spec.page_size_bytes]

    def collective_rpc(self, *args: Any, **kwargs: Any) -> list[Any]:
        """Do nothing. vLLM calls its workers' methods by name through here, and there are none."""
        return []

    def check_health(self) -> None:
        """Do nothing. The runner is in this process, and reports a failure by raising."""

    def execute_model(self, scheduled: SchedulerOutput, non_block: bool = False) -> Future[Any]:
        """Return the scheduled requests' next tokens, and start to decode those that follow."""
        self._collect_decode()
        starts = self._update_pages(scheduled)
        num_tokens = scheduled.num_scheduled_tokens
        states = {request_id: self._states[request_id] for request_id in num_tokens}
        self._prefill(
            [
                (state, state.chunk(starts[request_id], num_tokens[request_id], num_samples=1))
                for request_id, state in states.items()
                if state.pending is None
            ]
        )
        sampled = {request_id: state.commit_pending() for request_id, state in states.items()}

        # After a full step more prompts are waiting. It is faster to prefill those first, and then
        # to decode all together.
        is_full = scheduled.total_num_scheduled_tokens >= self._limits.max_step_tokens
        if self._limits.decode_steps and not is_full:
            self._start_decode(
                [
                    state
                    for request_id, state in states.items()
                    if state.continues_after(sampled[request_id])
                ]
            )

        indices = {request_id: index for index, request_id in enumerate(sampled)}
        output: Future[Any] = Future()
        output.set_result(ModelRunnerOutput(list(sampled), indices, list(sampled.values())))
        return output

    def _update_pages(self, scheduled: SchedulerOutput) -> dict[str, int]:
        """Record newly allocated pages, and return the position at which each request resumes."""
        starts = {}
        for new in scheduled.scheduled_new_reqs:
            self._states[new.req_id].pages = list(new.block_ids[0])
            starts[new.req_id] = new.num_computed_tokens
        cached = scheduled.scheduled_cached_reqs
        for request_id, new_pages, start in zip(
            cached.req_ids, cached.new_block_ids, cached.num_computed_tokens, strict=True
        ):
            state = self._states[request_id]
            starts[request_id] = start
            if request_id in cached.resumed_req_ids:
                # It was preempted, and its old pages may belong to another request now.
                state.pages = []
                state.pending = None
            if new_pages:
                state.pages += new_pages[0]
        return starts

    def _prefill(self, batch: list[tuple[RequestState, Chunk]]) -> None:
        """Run the chunks, and leave a pending token with each request whose chunk is its last."""
        if not batch:
            return
        output = self._runner.prefill([chunk for _, chunk in batch])
        sampled = [state for state, chunk in batch if chunk.num_samples]
        for row, state in enumerate(sampled):
            state.pending = output.select(np.s_[row : row + 1])

    def _start_decode(self, states: list[RequestState]) -> None:
        if not states:
            return
        num_steps = self._limits.decode_steps
        chunks = [state.chunk(len(state.tokens) - 1, 1, num_steps) for state in states]
        self._in_flight = (states, self._runner.decode(chunks))

    def _collect_decode(self) -> None:
        """Wait for the decoding that the last step started, and make its tokens pending."""
        if self._in_flight is None:
            return
        states, decode_loop = self._in_flight
        self._in_flight = None
        output = decode_loop.collect()
        for row, state in enumerate(states):
            state.pending = output.select(np.s_[row, : len(state.unused_uniforms)])


class _MultiStepScheduler(Scheduler):
    """vLLM's scheduler, made to accept several sampled tokens from one step."""

    def _update_request_with_output(self, request: Any, new_token_ids: list[int]) -> Any:
        kept, stopped = super()._update_request_with_output(request, new_token_ids)
        request.num_computed_tokens += len(kept) - 1  # all but the last went through the model
        return kept, stopped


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
