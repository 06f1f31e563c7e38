"""Several decode steps in a row that never leave the device, each a replay of one graph."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rlmesh.generator.sampler import SamplingTensors, sample
from rlmesh.generator.shared_prefix import max_tiles, shared_keys
from rlmesh.generator.types import Chunk, Limits, SamplerOutput
from rlmesh.kernels.attention import SMALL_TILE_ROWS
from rlmesh.kernels.devices import widest_float
from rlmesh.kernels.metadata import AttentionMetadata, SharedPrefix, Span
from rlmesh.kernels.nvidia import Graphs
from rlmesh.models.decoder import Decoder, ForwardBatch
from rlmesh.types import Sampling

_MIN_SHARING_SIZE = 32  # fewer sequences leave the device room to read a prompt for each


def bucket(num_sequences: int) -> int:
    """The size of the graph that serves this many: a power of two, or past 64 a multiple of 64."""
    step = min(1 << (num_sequences - 1).bit_length(), 64)
    return -(-num_sequences // step) * step


class Decoding:
    """Buffers for `size` sequences, and a step that advances them. Spare rows use page 0."""

    def __init__(
        self, decoder: Decoder, cache: Tensor, limits: Limits, size: int, truncates: bool,
        graphs: Graphs | None,
    ) -> None:  # fmt: skip
        self.decoder, self.cache, self.truncates = decoder, cache, truncates
        device = decoder.device
        spans = [Span(0, 1, np.zeros(limits.pages_per_sequence))] * size
        layout = AttentionMetadata.of(
            spans, limits.page_size, decoder.num_queries_per_kv, SMALL_TILE_ROWS, device
        )
        self.layout = replace(layout, max_seq_len=limits.max_positions)
        self.page_table = self.layout.pages.view(size, -1)
        if size >= _MIN_SHARING_SIZE:
            zeros = self.page_table.new_zeros
            self.layout = replace(
                self.layout, shared_prefix=SharedPrefix(zeros(max_tiles(size), 3), zeros(size))
            )
        self.tokens = torch.zeros(size, dtype=torch.int64, device=device)
        self.shifts = torch.zeros_like(self.tokens)  # of RoPE's positions, after images
        self.settings = SamplingTensors.of([Sampling()] * size, device)
        self.step = torch.zeros(1, dtype=torch.int64, device=device)
        self.sampled = self.tokens.new_zeros(limits.decode_steps, size)
        self.logprobs = torch.zeros_like(self.sampled, dtype=torch.float32)
        self.checksums = torch.zeros_like(self.sampled, dtype=torch.int32)
        self.uniforms = self.tokens.new_zeros(
            limits.decode_steps, size, 2, dtype=widest_float(device)
        )
        self._take_step = self._advance if graphs is None else graphs.capture(self._advance)

    def _advance(self) -> None:
        decoder, positions, page_size = self.decoder, self.layout.positions, self.layout.page_size
        pages = self.page_table.gather(1, (positions // page_size).long()[:, None])[:, 0]
        slots = pages.long() * page_size + positions % page_size
        batch = ForwardBatch(
            self.tokens, self.layout, kv_cache=self.cache, slot_mapping=slots, static_shapes=True
        )
        if decoder.mrope_axes is not None:
            batch = replace(batch, mrope_positions=(positions + self.shifts)[:, None].expand(-1, 3))
        hidden = decoder(batch)
        logits, uniforms = decoder.logits(hidden, decoder.lm_head), self.uniforms[self.step][0]
        tokens, logprobs, checksums = sample(
            logits, self.settings, uniforms, self.truncates, decoder.kernels, decoder.ranks.tp
        )
        self.sampled.index_copy_(0, self.step, tokens[None])
        self.logprobs.index_copy_(0, self.step, logprobs[None])
        self.checksums.index_copy_(0, self.step, checksums[None])
        self.tokens.copy_(tokens)
        positions += 1
        self.step += 1

    def launch(self, chunks: list[Chunk]) -> None:
        """Start on chunks of one token each, without waiting for the device."""
        size = len(self.tokens)
        tokens, positions = np.zeros(size, np.int64), np.zeros(size, np.int32)
        pages, uniforms = np.zeros(self.page_table.shape, np.int32), np.zeros(self.uniforms.shape)
        for row, chunk in enumerate(chunks):
            tokens[row], positions[row] = chunk.tokens[0], chunk.start
            pages[row, : len(chunk.pages)] = chunk.pages
            uniforms[: len(chunk.uniforms), row] = chunk.uniforms
        samplings = [chunk.sampling for chunk in chunks] + [Sampling()] * (size - len(chunks))
        buffers = [
            self.tokens,
            self.layout.positions,
            self.page_table,
            self.uniforms,
            *self.settings,
        ]
        values = [
            tokens,
            positions,
            pages,
            uniforms,
            *SamplingTensors.of(samplings, torch.device("cpu")),
        ]
        if self.decoder.mrope_axes is not None:
            shifts = [c.visual.mrope_positions[0, 0] - c.start if c.visual else 0 for c in chunks]
            buffers.append(self.shifts)
            values.append(np.pad(shifts, (0, size - len(chunks))))
        if self.layout.shared_prefix is not None:
            buffers += self.layout.shared_prefix
            values += shared_keys(
                pages[: len(chunks)], size, self.layout.page_size, self.decoder.num_queries_per_kv
            )
        for buffer, value in zip(buffers, values, strict=True):
            buffer.copy_(torch.as_tensor(value))
        self.step.zero_()
        for _ in range(max(len(chunk.uniforms) for chunk in chunks)):
            self._take_step()

    def collect(self) -> SamplerOutput:
        """Return arrays [size, decode steps], valid as far as each chunk had uniforms."""
        buffers = (self.sampled, self.logprobs, self.checksums)
        return SamplerOutput(*(buffer.cpu().numpy().T.copy() for buffer in buffers))
