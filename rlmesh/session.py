"""The primitives of reinforcement learning on a generator, a trainer and a reference model."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.algorithms.pickled_loss import PickledLoss
from rlmesh.chat.messages import as_messages
from rlmesh.config.fields import check_range
from rlmesh.config.ranges import NonNegativeFloat
from rlmesh.config.schema import Config
from rlmesh.config.validation import checked_request
from rlmesh.console import outlive_readers
from rlmesh.errors import ConfigError, RunError
from rlmesh.mesh.faults import RetryBudget, run_until_failure
from rlmesh.mesh.hosts import open_cluster
from rlmesh.rollout.episodes import RngStream, sampling_of
from rlmesh.run.calling import blocking, on_event_loop
from rlmesh.run.event_loop import EventLoopThread
from rlmesh.run.identity import model_identity
from rlmesh.run.lifetime import Lifetime
from rlmesh.run.plan import Plan, make_session_plan
from rlmesh.run.session_state import export_model, read_state, save_state
from rlmesh.samples import Sample, sample_of, token_array
from rlmesh.serving.meshes import Meshes
from rlmesh.serving.policy import Policy
from rlmesh.serving.trajectories import check_tokens, checked_samples, training_inputs
from rlmesh.trainer.trainer import Loss
from rlmesh.types import (
    ForwardBackwardResult,
    Message,
    OptimStepResult,
    Parity,
    Progress,
    Request,
)

logger = logging.getLogger(__name__)
_Result = TypeVar("_Result")


class Session:
    """Starts the meshes that `config` describes, without a task or a recipe.

    They stay up until `close`, the end of a `with`, or until the program lets go of the session.
    Each method that waits for them also has a form ending in `_async`, to be awaited. Calls of the
    trainer run one at a time, in order, and sampling goes on beside them. Bad input raises
    ConfigError, and a failure RunError.

    Args:
        config: Its model, layout, optimizer and algorithm apply. Its `rollout` gives the defaults
            of `sample`, and sizes the generator's cache. The roles' logs go to `out`, if set.
        reference: Start the reference model although `algorithm.kl` is 0, and
            `config.reference.model` is not set.
    """

    def __init__(self, config: Config, *, reference: bool = False) -> None:
        outlive_readers()
        plan = make_session_plan(config, reference)
        logger.info(plan.placement.describe())
        self._events = EventLoopThread()
        self._opened = AsyncExitStack()
        self._lifetime = Lifetime(self, partial(_close, self._opened, self._events))
        self._is_supervised = False
        try:
            self._attach(plan, self._events.run(self._start(plan)))
        except BaseException:
            self.close()
            raise
        self._lifetime.begin(self)

    @classmethod
    def _on(cls, meshes: Meshes, plan: Plan, events: EventLoopThread) -> Self:
        """Return a session on the meshes of a run, which starts, replaces and stops them."""
        session = cls.__new__(cls)
        session._events = events
        session._is_supervised = True
        session._attach(plan, meshes)
        return session

    @property
    def version(self) -> int:
        """The version of the weights that `sample` uses. Each `sync_weights` adds one."""
        return self._policy.version

    @property
    def tokenizer(self) -> Any:
        """The model's Hugging Face tokenizer."""
        return self._plan.chat.tokenizer

    def encode(self, prompt: str | list[Message]) -> list[int]:
        """Return the token ids of a user's text or of chat messages, ready for the answer.

        A last message of the assistant is the beginning of that answer.
        """
        messages = as_messages(prompt, None, "the prompt")
        try:
            return self._plan.chat.render_text(messages)
        except ConfigError:
            raise
        except Exception as error:  # a template can raise anything
            raise ConfigError(f"the prompt cannot be rendered: {error}") from None

    @on_event_loop
    async def sample_async(
        self,
        prompt: ArrayLike,
        n: int = 1,
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: Sequence[str] | str | None = None,
        seed: int | None = None,
    ) -> list[Sample]:
        """Sample `n` continuations of a prompt's token ids, with the weights last synced.

        Settings that are None come from `config.rollout`, and a temperature of 0 is greedy. The
        prompt, the weights and `seed` fix the samples. Without a seed, each call takes the next
        of a series that `config.seed` fixes.
        """
        tokens = token_array(prompt, "prompt")
        check_tokens(tokens, "prompt", self._plan.placement.spec.num_token_ids)
        given: dict[str, Any] = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "stop": stop,
        }
        settings = checked_request(self._plan.config.rollout, given, len(tokens), n, seed)
        sampling = sampling_of(settings, settings.temperature)
        if seed is not None:
            key = (seed, int(RngStream.SEEDED), 0)
        else:
            key = (self._plan.config.seed, int(RngStream.SESSION), self._num_draws)
            self._num_draws += 1
        chat = self._plan.chat

        async with self._publishing:
            group = self._meshes.open_group(self.version, n)
        requests = (
            Request(
                tokens, settings.max_tokens, sampling, (*key, i, 0), chat.end_tokens, settings.stop
            )
            for i in range(n)
        )
        return [
            replace(
                sample_of(tokens, out, sampling),
                text=chat.text_of(out.tokens.tolist(), settings.stop),
            )
            for out in await group.sample_all(requests)
        ]

    @on_event_loop
    async def logprobs_async(
        self, samples: Sequence[Sample], *, reference: bool = False
    ) -> list[np.ndarray]:
        """Score samples with the trainer's present weights, or with the reference model.

        Each array is as long as its sample, with NaN at the same places. The trainer's are of the
        distribution that the sample was drawn from, and the reference's lack top-k and top-p.
        """
        if reference:
            return await self._policy.reference_logprobs(await self._checked(samples))
        async with self._training:
            return await self._policy.logprobs(await self._checked(samples))

    @on_event_loop
    async def forward_backward_async(
        self,
        samples: Sequence[Sample],
        *,
        advantages: Sequence[float | ArrayLike] | None = None,
        loss: Loss | None = None,
        batch: Sequence[Sample] | None = None,
        reference_logprobs: Sequence[ArrayLike] | None = None,
        proximal_logprobs: Sequence[ArrayLike] | None = None,
        return_logprobs: bool = True,
    ) -> ForwardBackwardResult:
        """Compute a loss on the samples, and add its gradient to the stored one.

        Samples of the trainer's present weights are checked against the generator's numbers.
        If the call fails on the trainer, or is interrupted, the stored gradient is dropped.

        Args:
            samples: Their tokens whose log-prob is not NaN are trained on.
            advantages: For each sample a number, or an array with one for each token.
            loss: A function from `rlmesh.SampledTokens` to a loss for each token, in place of
                `config.algorithm`'s. The KL term and the entropy bonus apply to either.
            batch: The loss is averaged as `config.algorithm` says over these samples, by default
                over `samples`. Calls on parts of one `batch` add up to one call on all of it.
            reference_logprobs: For the KL term. By default the reference is asked for them.
            proximal_logprobs: Those that the ratio is clipped against. By default they are the
                samples' own, or for samples of an earlier version the trainer's present ones.
            return_logprobs: If false, the result's `logprobs` is empty, which saves memory.
        """
        algorithm = self._plan.config.algorithm
        if advantages is None and loss is None and Algorithm.of(algorithm).loss is None:
            raise ConfigError("forward_backward needs advantages, or a loss of your own")
        given = {
            "advantages": advantages,
            "reference_logprobs": reference_logprobs,
            "proximal_logprobs": proximal_logprobs,
        }
        async with self._adding_to_gradient():
            samples = await self._checked(samples)
            batch = samples if batch is None else await self._checked(batch)
            inputs = await asyncio.to_thread(training_inputs, given, samples, batch)
            pickled_loss = None
            if loss is not None:
                pickled_loss = await asyncio.to_thread(self._checked_loss, loss, samples, inputs)
            if algorithm.kl and reference_logprobs is None:
                inputs["reference_logprobs"] = await self._policy.reference_logprobs(samples)
            return await self._policy.forward_backward(
                samples, inputs, pickled_loss, batch, return_logprobs
            )

    @on_event_loop
    async def optim_step_async(self, lr: float | None = None) -> OptimStepResult:
        """Clip the stored gradient, take an AdamW step at `lr` or `trainer.lr`, and clear it.

        A gradient that is not finite is dropped. The generator is unchanged until `sync_weights`.
        """
        check_range("lr", lr, NonNegativeFloat | None)
        rate = self._plan.config.trainer.lr if lr is None else float(lr)

        async def step() -> OptimStepResult:
            if not self._policy.has_gradient:
                raise ConfigError("there is no gradient to apply; call forward_backward first")
            return await self._policy.optim_step(rate)

        return await self._to_its_end(step)

    @on_event_loop
    async def sync_weights_async(self) -> int:
        """Give the generators the trainer's weights, and return their new version.

        It waits for samples in flight whose version is no longer kept. `rollout.staleness` says
        how many versions are kept besides the newest.
        """
        return await self._to_its_end(lambda: self._publish(self.version + 1))

    @on_event_loop
    async def check_parity_async(self, samples: Sequence[Sample]) -> Parity | None:
        """Score samples on the trainer with the version that drew them, and compare.

        With `config.exact`, any difference raises RunError. None means that no token was checked.
        """
        async with self._training:
            return await self._policy.check_parity(await self._checked(samples))

    @on_event_loop
    async def export_async(self, folder: str | Path) -> Path:
        """Write the trainer's weights as a Hugging Face folder, and return its path.

        LoRA's adapters are merged, and are also in `adapter/` inside it.
        """
        path = Path(folder).expanduser().resolve()
        if self._plan.placement.spec.is_read_from(path):
            raise ConfigError(f"{path} is the model that this session runs; choose another folder")

        async def export() -> Path:
            options = self._plan.export_options(self.version)._replace(adapters_inside=True)
            await export_model(path, partial(self._meshes.trainer.export, options=options))
            return path

        return await self._to_its_end(export)

    @on_event_loop
    async def save_state_async(self, folder: str | Path) -> Path:
        """Save the fp32 weights, Adam's state and the series of seeds. A gradient is not saved."""
        path = Path(folder).expanduser().resolve()

        async def save() -> Path:
            version = self.version + (not self._policy.is_published)
            progress = Progress(version, (self._num_draws,))
            await save_state(self._meshes.trainer, path, progress, model_identity(self._plan))
            return path

        return await self._to_its_end(save)

    @on_event_loop
    async def load_state_async(self, folder: str | Path) -> None:
        """Load a saved state or a run's checkpoint, of any layout, and sync the weights.

        The version becomes the saved one, or the next if this session has had that already.
        """
        path = Path(folder).expanduser().resolve()

        async def load() -> None:
            checkpoint = await read_state(self._meshes.trainer, path, model_identity(self._plan))
            self._drop_gradient()
            await self._meshes.trainer.restore(checkpoint, [])
            self._num_draws = checkpoint.progress.position[0]
            await self._publish(max(checkpoint.progress.step, self.version + 1))

        await self._to_its_end(load)

    sample = blocking(sample_async)
    logprobs = blocking(logprobs_async)
    forward_backward = blocking(forward_backward_async)
    optim_step = blocking(optim_step_async)
    sync_weights = blocking(sync_weights_async)
    check_parity = blocking(check_parity_async)
    export = blocking(export_async)
    save_state = blocking(save_state_async)
    load_state = blocking(load_state_async)

    def close(self) -> None:
        """Stop every process. Nothing is saved. It is safe to call this again."""
        self._lifetime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await asyncio.to_thread(self.close)

    async def _start(self, plan: Plan) -> Meshes:
        out = plan.config.out
        logs = Path(out, "logs").expanduser() if out else Path(tempfile.mkdtemp(prefix="rlmesh-"))
        try:
            logs.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"cannot create the folder {logs}: {error.strerror}") from None
        cluster = await self._opened.enter_async_context(open_cluster(plan.config, logs.resolve()))
        meshes = Meshes(plan.placement, cluster, RetryBudget(plan.config.faults.retries))

        async def stop() -> None:
            has_failed = meshes.failure.done() or not meshes.is_up
            await meshes.stop()
            if out is None and not has_failed:  # otherwise an error has named a file in it
                shutil.rmtree(logs, ignore_errors=True)

        self._opened.push_async_callback(stop)
        await run_until_failure(meshes.failure, meshes.start(None))
        return meshes

    def _drop_gradient(self) -> None:
        self._policy.has_gradient = False

    def _attach(self, plan: Plan, meshes: Meshes) -> None:
        self._plan = plan
        self._meshes = meshes
        self._policy = Policy(meshes, plan.config)
        self._training = asyncio.Lock()  # held during each call of the trainer
        self._publishing = asyncio.Lock()  # held while no version may be chosen to sample with
        self._num_draws = 0

    def _check_open(self) -> None:
        if not self._is_supervised and self._lifetime.is_closed:
            raise RunError("this session is closed")

    def _unless_lost(self, work: Coroutine[Any, Any, _Result]) -> Awaitable[_Result]:
        return run_until_failure(self._meshes.failure, work)

    async def _checked(self, samples: Sequence[Sample]) -> list[Sample]:
        placement = self._plan.placement
        limits = (placement.spec.num_token_ids, placement.limits.max_context)
        return await asyncio.to_thread(checked_samples, samples, *limits)

    def _checked_loss(
        self, loss: Loss, samples: Sequence[Sample], inputs: dict[str, Sequence[Any]]
    ) -> PickledLoss:
        """Return the loss as it is sent, or raise ConfigError if it fails on a tiny example."""
        config = self._plan.config.algorithm
        has_reference = bool(config.kl) or "reference_logprobs" in inputs
        is_off_policy = any(map(self._policy.is_off_policy, samples))
        has_proximal = is_off_policy or "proximal_logprobs" in inputs
        pickled = PickledLoss(loss)
        replace(Algorithm.of(config), loss=loss).check_loss(has_reference, has_proximal)
        return pickled

    @asynccontextmanager
    async def _adding_to_gradient(self) -> AsyncIterator[None]:
        """Hold the trainer for a block. An interrupt, however early, drops the stored gradient."""
        async with self._training:
            try:
                yield
            except asyncio.CancelledError:
                self._drop_gradient()
                raise

    async def _to_its_end(self, change: Callable[[], Awaitable[_Result]]) -> _Result:
        """Wait for the trainer, and run `change`. Once it has begun, no interrupt stops it."""
        if self._is_supervised:  # the run decides when its steps may be cancelled
            async with self._training:
                return await change()
        await self._training.acquire()
        task = asyncio.ensure_future(change())
        task.add_done_callback(self._end_change)
        return await asyncio.shield(task)

    def _end_change(self, task: asyncio.Future[Any]) -> None:
        self._training.release()
        if not task.cancelled():
            task.exception()  # its caller may have left, and asyncio would then complain

    async def _publish(self, version: int) -> int:
        async with self._publishing:
            await self._policy.publish(version)
        if not self._is_supervised:
            self._meshes.retries.reset(except_for=self._meshes.roles_down())
        await self._meshes.wait_until_loaded(version)
        return version


def _close(opened: AsyncExitStack, events: EventLoopThread) -> None:
    try:
        events.run(opened.aclose())
    finally:
        events.stop()
