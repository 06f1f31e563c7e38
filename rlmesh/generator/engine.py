"""vLLM's engine core, with rlmesh's runner where its workers would be."""

from rlmesh.generator.platform import StandIn  # isort: skip

import json
import tempfile
from concurrent.futures import Future
from dataclasses import dataclass, field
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

from rlmesh.generator.decoding import Decoding
from rlmesh.generator.runner import ModelRunner
from rlmesh.generator.types import Chunk, Limits, SamplerOutput
from rlmesh.models.vision.inputs import ImagePositions
from rlmesh.types import Request


@dataclass
class Turn:
    """A request in flight. Its log-probs stay here, outside vLLM's objects."""

    request: Request
    uniforms: np.ndarray  # [max_tokens, 2]
    tokens: list[int]  # prompt included; it may run past the turn's end
    shown: ImagePositions | None
    logprobs: list[np.ndarray] = field(default_factory=list)
    logit_checksums: list[np.ndarray] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)
    ahead: SamplerOutput | None = None  # sampled, and not yet asked for

    @property
    def unused_uniforms(self) -> np.ndarray:
        return self.uniforms[len(self.tokens) - len(self.request.prompt) :]

    def chunk(self, start: int, num_tokens: int, num_samples: int) -> Chunk:
        wanted = num_samples if start + num_tokens == len(self.tokens) else 0
        tokens, uniforms = self.tokens[start : start + num_tokens], self.unused_uniforms[:wanted]
        visual = self.shown.for_span(start, start + num_tokens) if self.shown else None
        return Chunk(tokens, start, self.pages, self.request.sampling, uniforms, visual)

    def advance(self) -> list[int]:
        """Take the tokens that were sampled ahead, if there are any."""
        if self.ahead is None:
            return []
        tokens = self.ahead.tokens.tolist()
        self.tokens += tokens
        self.logprobs.append(self.ahead.logprobs)
        self.logit_checksums.append(self.ahead.logit_checksums)
        self.ahead = None
        return tokens


class _RunnerExecutor(Executor):
    """Turns the scheduler's decisions into chunks. `start_engine` binds the first two attributes.

    A step ends by starting its sequences' next tokens, so the device samples while the scheduler's
    Python runs. No schedule can make those tokens wrong: they depend on their own sequence alone.
    """

    runner: ModelRunner
    turns: dict[str, Turn]
    running: tuple[list[Turn], Decoding] | None = None
    supported_tasks = ("generate",)

    def _init_executor(self) -> None:
        # The runner owns the cache. To vLLM it is one layer, whose pages it hands out.
        page_size = self.runner.limits.page_size
        self.page = FullAttentionSpec(
            block_size=page_size, num_kv_heads=1, head_size=1, dtype=torch.bfloat16
        )

    def get_kv_cache_specs(self) -> list[dict[str, Any]]:
        return [{"cache": self.page}]

    def determine_available_memory(self) -> list[int]:
        return [self.runner.limits.num_pages * self.page.page_size_bytes]

    def collective_rpc(self, *args: Any, **kwargs: Any) -> list[Any]:
        return []  # vLLM's own workers, of which there are none

    def check_health(self) -> None:
        """The runner is in this process: it fails by raising."""

    def execute_model(self, scheduled: SchedulerOutput, non_block: bool = False) -> Future[Any]:
        self._collect()
        starts = self._update_pages(scheduled)
        turns = {name: self.turns[name] for name in scheduled.num_scheduled_tokens}
        self._prefill(
            [
                (turn, turn.chunk(starts[name], scheduled.num_scheduled_tokens[name], 1))
                for name, turn in turns.items()
                if turn.ahead is None
            ]
        )
        sampled = {name: turn.advance() for name, turn in turns.items()}
        # After a full step more prompts are waiting, and it is faster to decode all together.
        limits = self.runner.limits
        if limits.decode_steps and scheduled.total_num_scheduled_tokens < limits.max_step_tokens:
            self._decode(
                [turns[name] for name, new in sampled.items() if _goes_on(turns[name], new)]
            )
        done: Future[Any] = Future()
        indices = {name: index for index, name in enumerate(sampled)}
        done.set_result(ModelRunnerOutput(list(sampled), indices, list(sampled.values())))
        return done

    def _update_pages(self, scheduled: SchedulerOutput) -> dict[str, int]:
        """Returns the position at which each scheduled turn goes on."""
        starts = {}
        for new in scheduled.scheduled_new_reqs:
            self.turns[new.req_id].pages = list(new.block_ids[0])
            starts[new.req_id] = new.num_computed_tokens
        known = scheduled.scheduled_cached_reqs
        for name, added, start in zip(
            known.req_ids, known.new_block_ids, known.num_computed_tokens, strict=True
        ):
            turn, starts[name] = self.turns[name], start
            if name in known.resumed_req_ids:  # preempted: its old pages are someone else's now
                turn.pages, turn.ahead = [], None
            turn.pages += added[0] if added else []
        return starts

    def _prefill(self, work: list[tuple[Turn, Chunk]]) -> None:
        if work:
            drawn = self.runner.prefill([chunk for _, chunk in work])
            for row, turn in enumerate(turn for turn, chunk in work if len(chunk.uniforms)):
                turn.ahead = drawn.select(np.s_[row : row + 1])

    def _decode(self, turns: list[Turn]) -> None:
        if turns:
            steps = self.runner.limits.decode_steps
            chunks = [turn.chunk(len(turn.tokens) - 1, 1, steps) for turn in turns]
            self.running = turns, self.runner.decode(chunks)

    def _collect(self) -> None:
        if self.running is not None:
            (turns, decoding), self.running = self.running, None
            drawn = decoding.collect()
            for row, turn in enumerate(turns):
                turn.ahead = drawn.select(np.s_[row, : len(turn.unused_uniforms)])


def _goes_on(turn: Turn, new_tokens: list[int]) -> bool:
    has_room = bool(new_tokens and len(turn.unused_uniforms))
    return has_room and set(turn.request.end_tokens).isdisjoint(new_tokens)


class _SeveralTokensScheduler(Scheduler):
    """Accepts several sampled tokens from one step."""

    def _update_request_with_output(self, request: Any, new_token_ids: list[int]) -> Any:
        kept, stopped = super()._update_request_with_output(request, new_token_ids)
        request.num_computed_tokens += len(kept) - 1  # all but the last went through the model
        return kept, stopped


def start_engine(runner: ModelRunner, turns: dict[str, Turn]) -> EngineCore:
    """An engine whose requests are looked up in `turns`, by their ids."""
    executor = type("RunnerExecutor", (_RunnerExecutor,), {"runner": runner, "turns": turns})
    engine = EngineCore(_engine_config(runner.limits, executor), executor, log_stats=False)
    # Pages for the tokens that a step hands over, and for those that it starts.
    engine.scheduler.num_lookahead_tokens = max(2 * runner.limits.decode_steps - 1, 0)
    return engine


def _engine_config(limits: Limits, executor: type) -> VllmConfig:
    ModelRegistry.register_model("StandInForCausalLM", StandIn)
    stand_in = {
        "model_type": "llama",
        "architectures": ["StandInForCausalLM"],
        "max_position_embeddings": limits.max_positions,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(stand_in))
        return VllmConfig(
            model_config=ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True),
            cache_config=CacheConfig(block_size=limits.page_size, enable_prefix_caching=True),
            parallel_config=ParallelConfig(
                distributed_executor_backend=executor, worker_cls="none"
            ),
            scheduler_config=SchedulerConfig(
                max_model_len=limits.max_positions,
                is_encoder_decoder=False,
                max_num_batched_tokens=limits.max_step_tokens,
                max_num_seqs=min(limits.max_sequences, limits.max_step_tokens),
                enable_chunked_prefill=True,
                async_scheduling=False,
                scheduler_cls=_SeveralTokensScheduler,
            ),
        )
