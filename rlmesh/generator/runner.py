"""Run scheduled chunks through the decoder and its caches. Nothing here imports vLLM."""

from dataclasses import replace
from enum import Enum, auto
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np
import torch

from rlmesh.generator.cache_layout import CacheLayout
from rlmesh.generator.decode_inputs import DecodeInputs
from rlmesh.generator.decoding import DecodeLoop, graph_batch_size
from rlmesh.generator.draft_corpus import Corpus
from rlmesh.generator.draft_loop import DraftLoop, allocate_corpus
from rlmesh.generator.prefill_order import forward_passes
from rlmesh.generator.sampler import SamplingTensors, sample
from rlmesh.generator.shared_prefix import is_worth_sharing
from rlmesh.generator.types import Chunk, Limits, SamplerOutput
from rlmesh.kernels.devices import to_device, widest_float
from rlmesh.kernels.metadata import AttentionMetadata, Span, positions_of
from rlmesh.kernels.nvidia import Graphs
from rlmesh.kernels.state_metadata import StateMetadata
from rlmesh.models.decoder import Decoder, ForwardBatch
from rlmesh.models.vision.inputs import image_inputs
from rlmesh.parallel.symmetric import SymmetricGather


class _Command(Enum):
    """What rank 0 broadcasts to the other ranks of its replica."""

    PREFILL = auto()
    DECODE = auto()
    END_STEP = auto()  # some requests are still unfinished
    END_LAST_STEP = auto()  # none is


_Message = tuple[_Command, tuple[Any, ...]]  # with the arguments of its method


class _LoopKind(NamedTuple):
    """What a decode loop's graph depends on."""

    batch_size: int
    truncates: bool
    has_drafts: bool
    shares_prefixes: bool


class ModelRunner:
    """One rank's model and caches. All ranks use the same pages and slots, each for its own heads.

    Rank 0 is driven by the engine, and broadcasts each call to the others, which are in
    `run_as_worker`.
    """

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self.decoder = decoder
        self._world = decoder.ranks.world
        self.layout = CacheLayout(decoder, limits)
        # A recurrent state cannot be taken back to before a rejected draft.
        self.limits = replace(limits, draft_tokens=0) if self.layout.has_states else limits
        self.caches = self.layout.allocate(decoder.device)
        self.graphs = Graphs() if _supports_cuda_graphs(decoder) else None
        self.symmetric_gather = None
        tp = decoder.ranks.tp
        if self.graphs is not None and tp.size > 1:
            self.symmetric_gather = SymmetricGather.open(tp.process_group, decoder.device)
        self.decode_loops: dict[_LoopKind, DecodeLoop] = {}

    def prefill(self, chunks: list[Chunk]) -> SamplerOutput:
        """Run chunks of any length, and sample after each one's last `num_samples` tokens."""
        self._broadcast(_Command.PREFILL, chunks)
        return self._prefill(chunks)

    def decode(self, inputs: DecodeInputs, num_passes: int, corpus: Corpus | None) -> DecodeLoop:
        """Start so many decode passes. Collect their result before the next `decode`.

        With a `corpus`, the passes verify drafts that come from it.
        """
        self._broadcast(_Command.DECODE, inputs, num_passes, corpus)
        return self._decode(inputs, num_passes, corpus)

    def end_step(self, has_unfinished_requests: bool) -> None:
        """Let the other ranks return from `run_as_worker`."""
        command = _Command.END_STEP if has_unfinished_requests else _Command.END_LAST_STEP
        self._broadcast(command)

    def run_as_worker(self) -> bool:
        """Repeat rank 0's calls up to its `end_step`. Return whether any request is unfinished."""
        while True:
            command, arguments = self._receive()
            if command is _Command.PREFILL:
                self._prefill(*arguments)
            elif command is _Command.DECODE:
                self._decode(*arguments)
            else:
                return command is _Command.END_STEP

    def _broadcast(self, command: _Command, *arguments: Any) -> None:
        self._world.broadcast_object((command, arguments))

    def _receive(self) -> _Message:
        placeholder: _Message = (_Command.END_LAST_STEP, ())
        return self._world.broadcast_object(placeholder)

    @torch.no_grad()
    def _prefill(self, chunks: list[Chunk]) -> SamplerOutput:
        decoder = self.decoder
        device = decoder.device
        passes = [list(range(len(chunks)))]
        if self.layout.has_states:
            passes = forward_passes(chunks, self.limits.page_size)
        # Nothing is read back between the passes, so each is launched while the last one runs.
        hidden = [decoder(self._pack([chunks[index] for index in indices])) for indices in passes]
        to_sample = [index for index in chain(*passes) for _ in range(chunks[index].num_samples)]
        if not to_sample:
            return SamplerOutput(np.empty(0), np.empty(0), np.empty(0))
        uniforms = np.concatenate([chunks[index].uniforms for index in chain(*passes)])
        output = sample(
            decoder.logits(torch.cat(hidden), decoder.lm_head),
            SamplingTensors.of([chunks[index].sampling for index in to_sample], device),
            torch.from_numpy(uniforms).to(device, widest_float(device)),
            any(chunk.sampling.truncates for chunk in chunks),
            decoder.kernels,
            decoder.ranks.tp,
        )
        on_host = SamplerOutput(*(values.cpu().numpy() for values in output))
        return on_host.select(np.argsort(to_sample, kind="stable"))

    def _pack(self, chunks: list[Chunk]) -> ForwardBatch:
        """Return the batch of one forward pass, which wants the rows that are sampled after."""
        decoder = self.decoder
        device = decoder.device
        page_size = self.limits.page_size
        pool_by_window = self.layout.pool_by_window
        pools = [_spans(chunks, pool) for pool in range(len(self.layout.pool_windows))]
        lengths = [len(chunk.tokens) for chunk in chunks]
        tokens = np.array([token for chunk in chunks for token in chunk.tokens], np.int64)
        sampled_rows = [
            row
            for chunk, end in zip(chunks, accumulate(lengths), strict=True)
            for row in range(end - chunk.num_samples, end)
        ]
        slots = [to_device(_slot_mapping(spans, page_size), device) for spans in pools]
        attn_metadata = {
            kind: AttentionMetadata.of(
                pools[pool_by_window[kind.window]],
                page_size,
                kind.queries_per_kv,
                decoder.kernels.tile_rows,
                device,
            )
            for kind in decoder.attention_kinds
        }
        state_metadata = None
        if self.layout.has_states:
            sources = [chunk.state_source for chunk in chunks]
            destinations = [chunk.state_destination for chunk in chunks]
            state_metadata = StateMetadata.of(lengths, sources, destinations, device)
        return ForwardBatch(
            to_device(tokens, device),
            to_device(positions_of(pools[0]), device),
            attn_metadata,
            logits_indices=to_device(np.array(sampled_rows, np.int64), device),
            caches=self.caches,
            slot_mappings={window: slots[pool] for window, pool in pool_by_window.items()},
            state_metadata=state_metadata,
            **image_inputs(pools[0], [chunk.images for chunk in chunks], device),
        )

    @torch.no_grad()
    def _decode(self, inputs: DecodeInputs, num_passes: int, corpus: Corpus | None) -> DecodeLoop:
        batch_size = graph_batch_size(len(inputs)) if self.graphs else len(inputs)
        shares = corpus is None and is_worth_sharing(inputs.page_tables[0], self.limits.page_size)
        kind = _LoopKind(batch_size, inputs.truncates, corpus is not None, shares)
        if kind not in self.decode_loops:
            if self.graphs is None:
                # Batches are then not padded, and buffers for every size would pile up.
                self.decode_loops.clear()
            self.decode_loops[kind] = self._new_loop(kind)
        loop = self.decode_loops[kind]
        if isinstance(loop, DraftLoop):
            assert corpus is not None
            loop.set_corpus(corpus)
        loop.launch(inputs, num_passes)
        return loop

    def _new_loop(self, kind: _LoopKind) -> DecodeLoop:
        arguments = (self.decoder, self.caches, self.limits, kind.batch_size, kind.truncates)
        if kind.has_drafts:
            loop: DecodeLoop = DraftLoop(*arguments, self._corpus)
        else:
            loop = DecodeLoop(*arguments, kind.shares_prefixes)
        if self.graphs is not None:
            loop.capture(self.graphs, self.symmetric_gather)
        return loop

    @cached_property
    def _corpus(self) -> torch.Tensor:
        return allocate_corpus(self.limits, self.decoder.device)


def _supports_cuda_graphs(decoder: Decoder) -> bool:
    """Tell whether the decoder's kernels and collectives can all be captured."""
    parts = (decoder.kernels, decoder.ranks.tp, decoder.ranks.ep)
    return decoder.device.type != "cpu" and all(part.capturable for part in parts)


def _spans(chunks: list[Chunk], pool: int) -> list[Span]:
    """Return the chunks as spans, with their pages in one pool."""
    return [
        Span(chunk.start, len(chunk.tokens), np.array(chunk.page_tables[pool])) for chunk in chunks
    ]


def _slot_mapping(spans: list[Span], page_size: int) -> np.ndarray:
    """Return the slot of the KV cache to which each token of the spans is written."""
    slots = []
    for start, num_tokens, pages in spans:
        page_index, offset = np.divmod(np.arange(start, start + num_tokens), page_size)
        slots.append(np.take(pages, page_index) * page_size + offset)
    return np.concatenate(slots)
