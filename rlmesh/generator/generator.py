"""Requests in, samples out."""

from rlmesh.generator.engine import Turn, start_engine  # isort: skip

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import FinishReason
from vllm.v1.request import Request as EngineRequest

from rlmesh.errors import RunError
from rlmesh.generator.runner import ModelRunner
from rlmesh.generator.sampler import noise
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.models.vision.inputs import ImagePositions
from rlmesh.types import Finish, Request, RequestOutput


class Generator:
    """The first rank of a replica. Whoever changes the weights sets `version` to a new number."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self.decoder, self.limits = runner, runner.decoder, runner.limits
        self.version = 0
        self.turns: dict[str, Turn] = {}
        self.engine = start_engine(runner, self.turns)
        self._hashed: tuple[Any, list[Any]] = None, []

    @property
    def cache_use(self) -> float:
        return self.engine.scheduler.kv_cache_manager.usage

    def generate(self, requests: Sequence[Request]) -> list[RequestOutput]:
        """Step until all of them have ended."""
        samples = self.step({str(number): request for number, request in enumerate(requests)})
        while self.turns:
            samples |= self.step({})
        return [samples[str(number)] for number in range(len(requests))]

    def step(
        self, new: Mapping[str, Request], dropped: Collection[str] = ()
    ) -> dict[str, RequestOutput]:
        """Take on `new` requests, by name, run once, and return the samples that have ended.

        Each sample depends on its request and the weights, and not on the other requests.
        """
        self._drop(dropped)
        try:
            for name, request in new.items():
                self._submit(name, request)
            samples = self._run_once()
        except BaseException:
            self._drop(list(self.turns))
            raise
        if not (are_finite := all(np.isfinite(s.logprobs).all() for s in samples.values())):
            self._drop(list(self.turns))
        self.runner.release(goes_on=bool(self.turns))
        if not are_finite:
            raise RunError(f"the weights of version {self.version} give logits that are not finite")
        return samples

    def _drop(self, names: Collection[str]) -> None:
        self.engine.abort_requests([name for name in names if self.turns.pop(name, None)])

    def _submit(self, name: str, request: Request) -> None:
        assert 0 < len(request.prompt) <= self.limits.max_context - request.max_tokens
        uniforms = noise(request.noise_key, request.max_tokens)
        ids = np.asarray(request.prompt).tolist()
        shown = ImagePositions(ids, request.images) if request.images else None
        self.turns[name] = Turn(request, uniforms, list(ids), shown)
        # vLLM tells pages apart by their ids, so it is given an id of its own for each image.
        for image, places in shown.places if shown else ():
            for place in places.tolist():
                ids[place] = int(f"1{image.digest}", 16)
        ends = SamplingParams(
            max_tokens=request.max_tokens, stop_token_ids=list(request.end_tokens)
        )
        self.engine.add_request(
            EngineRequest(
                name,
                ids,
                ends,
                pooling_params=None,
                cache_salt=f"version {self.version}",  # keys of other weights never match
                block_hasher=self._hash_pages,
            )
        )

    def _hash_pages(self, request: EngineRequest) -> list[Any]:
        """vLLM's hashes of a request's new pages. Those of a group's prompt are made once."""
        if request.num_output_tokens:
            return self.engine.request_block_hasher(request)
        if (prompt := (request.cache_salt, request.prompt_token_ids)) != self._hashed[0]:
            self._hashed = prompt, self.engine.request_block_hasher(request)
        return self._hashed[1]

    def _run_once(self) -> dict[str, RequestOutput]:
        ended = {}
        batches, _ = self.engine.step()
        for output in (output for batch in batches.values() for output in batch.outputs):
            name, turn = output.request_id, self.turns[output.request_id]
            before = len(turn.tokens) - len(turn.logprobs[-1])
            end = before + len(output.new_token_ids)
            if (stop := self._find_stop_text(turn, before, end)) is not None:
                self.engine.abort_requests([name])
                ended[name] = self._finish(name, stop, "stop")
            elif output.finished:
                by_length = output.finish_reason == FinishReason.LENGTH
                ended[name] = self._finish(name, end, "length" if by_length else "stop")
        return ended

    def _finish(self, name: str, end: int, finish: Finish) -> RequestOutput:
        turn = self.turns.pop(name)
        tokens = np.array(turn.tokens[len(turn.request.prompt) : end], np.int32)
        logprobs = np.concatenate(turn.logprobs)[: len(tokens)]
        checksums = np.concatenate(turn.logit_checksums)[: len(tokens)].astype(np.uint16)
        return RequestOutput(tokens, logprobs, checksums, finish, self.version)

    def _find_stop_text(self, turn: Turn, before: int, end: int) -> int | None:
        """The first length past `before`, up to `end`, at which the turn holds a stop text."""
        if not (texts := turn.request.stop_texts):
            return None
        # A token is at least a byte. One more, as a decoder may strip the first token's space.
        window = max(len(text.encode()) for text in texts) + 1
        for length in range(before + 1, end + 1):
            tail = turn.tokens[max(length - window, len(turn.request.prompt)) : length]
            if any(text in self._tokenizer.decode(tail) for text in texts):
                return length
        return None

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self.decoder.spec.folder)
