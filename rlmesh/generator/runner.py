"""Run scheduled work through the decoder and its paged cache. Nothing here knows vLLM."""

import numpy as np
import torch

from rlmesh.generator.decoding import Decoding, bucket
from rlmesh.generator.sampler import SamplingTensors, sample
from rlmesh.generator.types import Chunk, Limits, SamplerOutput
from rlmesh.kernels.devices import widest_float
from rlmesh.kernels.metadata import AttentionMetadata, Span
from rlmesh.kernels.nvidia import Graphs
from rlmesh.models.decoder import Decoder, ForwardBatch
from rlmesh.models.vision.inputs import image_inputs


class ModelRunner:
    """Every rank has one, with the same pages of its own KV heads."""

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self.decoder, self.limits = decoder, limits
        spec, slots = decoder.spec, limits.num_pages * limits.page_size
        shape = (spec.num_layers, 2, slots, decoder.num_kv_heads, spec.head_dim)
        self.cache = torch.empty(shape, dtype=decoder.kernels.dtype, device=decoder.device)
        parts = (decoder.kernels, decoder.ranks.tp, decoder.ranks.ep)
        captures = decoder.device.type != "cpu" and all(part.capturable for part in parts)
        self.graphs = Graphs() if captures else None
        self.decode_loops: dict[tuple[int, bool], Decoding] = {}

    def prefill(self, chunks: list[Chunk]) -> SamplerOutput:
        """Compute any chunks. Returns a token for each that has uniforms."""
        return self._prefill(self._broadcast("prefill", chunks))

    def decode(self, chunks: list[Chunk]) -> Decoding:
        """Start to sample several tokens for chunks of one. Collect them before the next call."""
        return self._decode(self._broadcast("decode", chunks))

    def run_as_worker(self) -> bool:
        """On the other ranks: do as the first does up to its `release`. Returns `goes_on`."""
        while True:
            kind, chunks = self.decoder.ranks.world.broadcast_object(("", list[Chunk]()))
            if not chunks:
                return kind == "pause"
            self._prefill(chunks) if kind == "prefill" else self._decode(chunks)

    def release(self, goes_on: bool) -> None:
        self._broadcast("pause" if goes_on else "end", [])

    def _broadcast(self, kind: str, chunks: list[Chunk]) -> list[Chunk]:
        return self.decoder.ranks.world.broadcast_object((kind, chunks))[1]

    @torch.no_grad()
    def _prefill(self, chunks: list[Chunk]) -> SamplerOutput:
        decoder, device, page_size = self.decoder, self.decoder.device, self.limits.page_size
        spans = [Span(chunk.start, len(chunk.tokens), np.array(chunk.pages)) for chunk in chunks]
        slots = []
        for start, num_tokens, pages in spans:
            page, offset = np.divmod(np.arange(start, start + num_tokens), page_size)
            slots.append(np.take(pages, page) * page_size + offset)
        ready = [index for index, chunk in enumerate(chunks) if len(chunk.uniforms)]
        last_rows = np.cumsum([span.num_tokens for span in spans]) - 1
        batch = ForwardBatch(
            input_ids=torch.tensor(
                [token for chunk in chunks for token in chunk.tokens], device=device
            ),
            attn_metadata=AttentionMetadata.of(
                spans, page_size, decoder.num_queries_per_kv, decoder.kernels.tile_rows, device
            ),
            logits_indices=torch.from_numpy(last_rows[ready]).to(device),
            kv_cache=self.cache,
            slot_mapping=torch.from_numpy(np.concatenate(slots)).to(device),
            **image_inputs(spans, [chunk.visual for chunk in chunks], device),
        )
        hidden = decoder(batch)
        if not ready:
            return SamplerOutput(np.empty(0), np.empty(0), np.empty(0))
        drawn = sample(
            decoder.logits(hidden, decoder.lm_head),
            SamplingTensors.of([chunks[index].sampling for index in ready], device),
            torch.from_numpy(np.stack([chunks[index].uniforms[0] for index in ready])).to(
                device, widest_float(device)
            ),
            _truncates(chunks),
            decoder.kernels,
            decoder.ranks.tp,
        )
        return SamplerOutput(*(values.cpu().numpy() for values in drawn))

    @torch.no_grad()
    def _decode(self, chunks: list[Chunk]) -> Decoding:
        key = (bucket(len(chunks)) if self.graphs else len(chunks), _truncates(chunks))
        if key not in self.decode_loops:
            if self.graphs is None:  # every size then has buffers of its own, which would pile up
                self.decode_loops.clear()
            self.decode_loops[key] = Decoding(
                self.decoder, self.cache, self.limits, *key, self.graphs
            )
        self.decode_loops[key].launch(chunks)
        return self.decode_loops[key]


def _truncates(chunks: list[Chunk]) -> bool:
    return any(chunk.sampling.truncates for chunk in chunks)
