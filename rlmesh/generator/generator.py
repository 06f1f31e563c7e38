"""The generator's interface: it takes requests, and returns their sampled tokens."""

from rlmesh.generator.engine import start_engine  # isort: skip

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import FinishReason
from vllm.v1.request import Request as EngineRequest

from rlmesh.errors import RunError
from rlmesh.generator.draft_corpus import DraftGroups
from rlmesh.generator.outbox import Outbox
from rlmesh.generator.request_state import RequestState
from rlmesh.generator.runner import ModelRunner
from rlmesh.generator.sampler import noise
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.models.vision.inputs import ImagePositions
from rlmesh.types import Finish, Request, RequestOutput


@lru_cache(maxsize=16)  # a batch's requests have few different ones, and vLLM is slow to make them
def _stop_conditions(max_tokens: int, end_tokens: tuple[int, ...]) -> SamplingParams:
    return SamplingParams(max_tokens=max_tokens, stop_token_ids=list(end_tokens))


class Generator:
    """The engine on rank 0 of a replica.

    Whoever changes the weights must set `version` to a new number, which invalidates the prefix
    cache.
    """

    def __init__(self, runner: ModelRunner) -> None:
        self.runner = runner
        self.decoder = runner.decoder
        self.limits = runner.limits
        self.version = 0
        self._num_forgotten = 0  # how often `forget` was called
        self._states: dict[str, RequestState] = {}  # of the unfinished requests, by id
        self._outbox = Outbox()
        self._draft_groups = DraftGroups()
        self.engine = start_engine(runner, self._states)
        self._last_prompt: tuple[str, list[int]] | None = None  # its cache salt and its tokens
        self._last_prompt_hashes: list[Any] = []

    @property
    def cache_use(self) -> float:
        """The share of the KV cache that is in use."""
        return self.engine.scheduler.kv_cache_manager.usage

    def generate(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """Step until every request has finished, and return the outputs in the requests' order."""
        by_id = {str(index): request for index, request in enumerate(requests)}
        outputs = self.step(by_id)
        while len(outputs) < len(by_id):
            outputs |= self.step({})
        return [outputs[request_id] for request_id in by_id]

    def step(
        self, new_requests: Mapping[str, Request], aborted: Collection[str] = ()
    ) -> dict[str, RequestOutput]:
        """Add and abort requests by id, run one engine step, and return some finished outputs.

        An output depends only on its request and the weights, never on the other requests. If this
        raises, every request has been aborted. Many long outputs come over several calls.
        """
        self._abort(aborted)
        try:
            for request_id, request in new_requests.items():
                self._add_request(request_id, request)
            outputs = self._step_engine()
        except BaseException:
            self._abort([*self._states, *self._outbox.outputs])
            raise
        are_finite = all(np.isfinite(output.logprobs).all() for output in outputs.values())
        if not are_finite:
            self._abort([*self._states, *self._outbox.outputs])
        self.runner.end_step(has_unfinished_requests=bool(self._states))
        if not are_finite:
            raise RunError(f"the weights of version {self.version} give logits that are not finite")
        self._outbox.outputs |= outputs
        return self._outbox.take()

    def forget(self) -> None:
        """Abort every request in one step, and let the versions' numbers be used again."""
        self.step({}, aborted=[*self._states, *self._outbox.outputs])
        self._num_forgotten += 1

    def _abort(self, request_ids: Collection[str]) -> None:
        """Abort those of the requests whose outputs have not been returned yet."""
        self._outbox.discard(request_ids)
        unfinished = []
        for request_id in request_ids:
            if self._states.pop(request_id, None) is not None:
                unfinished.append(request_id)
        self.engine.abort_requests(unfinished)

    def _add_request(self, request_id: str, request: Request) -> None:
        assert 0 < len(request.prompt) <= self.limits.max_context - request.max_tokens
        resumed = request.resumed_tokens
        uniforms = noise(request.noise_key, resumed + request.max_tokens)[resumed:]
        token_ids = np.asarray(request.prompt).tolist()
        images = ImagePositions(token_ids, request.images) if request.images else None
        text = self._draft_groups.add(request.prompt) if self.limits.draft_tokens else None
        self._states[request_id] = RequestState(request, uniforms, list(token_ids), images, text)
        if images:
            # The prefix cache goes by token ids, so vLLM is given an id of its own for each image.
            for image, positions in images.images:
                for position in positions.tolist():
                    token_ids[position] = int(f"1{image.digest}", 16)
        self.engine.add_request(
            EngineRequest(
                request_id,
                token_ids,
                _stop_conditions(request.max_tokens, tuple(request.end_tokens)),
                pooling_params=None,
                # So that no page of other weights matches.
                cache_salt=f"version {self.version} after {self._num_forgotten}",
                block_hasher=self._hash_pages,
            )
        )

    def _hash_pages(self, request: EngineRequest) -> list[Any]:
        """Return vLLM's hashes of a request's new pages. A group's prompt is hashed only once."""
        if request.num_output_tokens:
            return self.engine.request_block_hasher(request)
        prompt = (request.cache_salt, request.prompt_token_ids)
        if prompt != self._last_prompt:
            self._last_prompt_hashes = self.engine.request_block_hasher(request)
            self._last_prompt = prompt
        return self._last_prompt_hashes

    def _step_engine(self) -> dict[str, RequestOutput]:
        """Run one step, and return the outputs of the requests that finished in it."""
        finished = {}
        outputs_by_client, _ = self.engine.step()
        outputs = [output for batch in outputs_by_client.values() for output in batch.outputs]
        for output in outputs:
            request_id = output.request_id
            state = self._states[request_id]
            old_length = len(state.tokens) - len(state.logprobs[-1])
            new_length = old_length + len(output.new_token_ids)  # vLLM cuts at an end token
            stop_length = self._find_stop_text(state, old_length, new_length)
            if stop_length is not None:
                self.engine.abort_requests([request_id])
                finished[request_id] = self._finish(request_id, stop_length, "stop")
            elif output.finished:
                finish: Finish = "length" if output.finish_reason == FinishReason.LENGTH else "stop"
                finished[request_id] = self._finish(request_id, new_length, finish)
        return finished

    def _finish(self, request_id: str, length: int, finish: Finish) -> RequestOutput:
        return self._states.pop(request_id).output(length, finish, self.version)

    def _find_stop_text(self, state: RequestState, old_length: int, new_length: int) -> int | None:
        """Return the first length in (old_length, new_length] that completes a stop text."""
        stop_texts = state.request.stop_texts
        if not stop_texts:
            return None
        # A token is at least one byte. One more is taken, as decoding may strip a leading space.
        window = max(len(text.encode()) for text in stop_texts) + 1
        turn_start = len(state.request.prompt) - state.request.resumed_tokens
        for length in range(old_length + 1, new_length + 1):
            tail = state.tokens[max(length - window, turn_start) : length]
            if any(text in self._tokenizer.decode(tail) for text in stop_texts):
                return length
        return None

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.decoder.spec.folder)
