"""Multi-step decoding: several decode steps in a row, with no round trip to the host.

On a GPU each step is one replay of a CUDA graph.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from math import ceil

import numpy as np
import torch
from torch import Tensor

from rlmesh.generator.cache_layout import CacheLayout
from rlmesh.generator.decode_inputs import DecodeInputs
from rlmesh.generator.sampler import SamplingTensors, sample
from rlmesh.generator.shared_prefix import max_tiles, shared_keys
from rlmesh.generator.types import Limits, SamplerOutput
from rlmesh.kernels.attention import SMALL_TILE_ROWS
from rlmesh.kernels.devices import DeviceTimer, widest_float
from rlmesh.kernels.metadata import AttentionMetadata, SharedPrefix, Span
from rlmesh.kernels.nvidia import Graphs
from rlmesh.kernels.state_metadata import NO_SLOT, StateMetadata
from rlmesh.models.decoder import Decoder, ForwardBatch
from rlmesh.models.layers.block import AttentionKind
from rlmesh.parallel.symmetric import SymmetricGather
from rlmesh.types import Sampling


def graph_batch_size(num_sequences: int) -> int:
    """Round up to the batch size of a CUDA graph: a power of two, or past 64 a multiple of 64."""
    next_power_of_two = 1 << (num_sequences - 1).bit_length()
    multiple = min(next_power_of_two, 64)
    return ceil(num_sequences / multiple) * multiple


class DecodeLoop:
    """The static buffers of one batch size, and the decode step that updates them in place.

    Rows past the real sequences are padding. They write to the reserved page 0, and to no state.
    """

    def __init__(
        self,
        decoder: Decoder,
        caches: list[tuple[Tensor, ...]],
        limits: Limits,
        batch_size: int,
        truncates: bool,
        shares_prefixes: bool = False,
        draft_tokens: int = 0,
    ) -> None:
        self.decoder = decoder
        self.caches = caches
        self.page_size = limits.page_size
        self.batch_size = batch_size
        self.truncates = truncates
        self.width = draft_tokens + 1  # the rows of each sequence
        num_rows = batch_size * self.width
        max_samples = limits.max_new_tokens + (self.width if draft_tokens else 0)
        device = decoder.device
        layout = CacheLayout(decoder, limits)
        self.pool_by_window = layout.pool_by_window

        # The inputs, which `launch` fills.
        self.positions = torch.arange(num_rows, dtype=torch.int32, device=device) % self.width
        self.page_tables = self.positions.new_zeros(
            len(layout.pool_windows), batch_size, limits.pages_per_sequence
        )
        self.attn_metadata = {
            kind: replace(
                _padding_metadata(kind, limits, batch_size, self.width, shares_prefixes, device),
                positions=self.positions,
                pages=self.page_tables[self.pool_by_window[kind.window]].flatten(),
            )
            for kind in decoder.attention_kinds
        }
        self.state_metadata = None
        if layout.has_states:
            no_slots = [NO_SLOT] * batch_size
            self.state_metadata = StateMetadata.of([1] * batch_size, no_slots, no_slots, device)
        self.tokens = torch.zeros(num_rows, dtype=torch.int64, device=device)
        self.rope_offsets = torch.zeros_like(self.tokens)  # how far images have shifted M-RoPE
        self.sampling = SamplingTensors.of([Sampling()] * num_rows, device)
        self.uniforms = torch.zeros(
            max_samples, batch_size, 2, dtype=widest_float(device), device=device
        )
        self.step = torch.zeros(1, dtype=torch.int64, device=device)

        # The outputs, [max_samples, batch_size], which `collect` reads.
        self.sampled_tokens = self.tokens.new_zeros(max_samples, batch_size)
        self.logprobs = torch.zeros_like(self.sampled_tokens, dtype=torch.float32)
        self.logit_checksums = torch.zeros_like(self.sampled_tokens, dtype=torch.int32)

        self._replay: Callable[[], None] | None = None
        self._timer = DeviceTimer(device)

    def capture(self, graphs: Graphs, symmetric_gather: SymmetricGather | None) -> None:
        """Capture the decode step in a graph. Call this before the first `launch`."""

        def step() -> None:
            with symmetric_gather.active() if symmetric_gather else nullcontext():
                self._decode_step()

        self._replay = graphs.capture(step)

    def launch(self, inputs: DecodeInputs, num_passes: int) -> None:
        """Queue up to so many decode steps, without waiting for the device."""
        self._copy_inputs(inputs)
        self.step.zero_()
        self._counts = np.minimum(inputs.num_left, num_passes)
        self._num_passes = int(self._counts.max())
        run_step = self._replay or self._decode_step
        with self._timer:
            for _ in range(self._num_passes):
                run_step()

    def collect(self) -> tuple[SamplerOutput, np.ndarray]:
        """Wait for the device. Return arrays [batch_size, max_samples], and each row's length."""
        buffers = (self.sampled_tokens, self.logprobs, self.logit_checksums)
        return SamplerOutput(*(buffer.cpu().numpy().T.copy() for buffer in buffers)), self._counts

    def pass_seconds(self) -> float:
        """Return the device's time for one pass of the launch that has been collected."""
        return self._timer.seconds() / self._num_passes

    def _decode_step(self) -> None:
        """Sample one token for each row, and make it that row's next input."""
        tokens, logprobs, checksums = self._sample(self.uniforms[self.step][0])
        self.sampled_tokens.index_copy_(0, self.step, tokens[None])
        self.logprobs.index_copy_(0, self.step, logprobs[None])
        self.logit_checksums.index_copy_(0, self.step, checksums[None])
        self.tokens.copy_(tokens)
        self.positions += 1
        self.step += 1

    def _sample(self, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Run the decoder on `tokens` at `positions`, and sample after each of them."""
        decoder = self.decoder
        positions = self.positions
        page_size = self.page_size
        page_index = (positions // page_size).long().view(self.batch_size, self.width)
        pages = self.page_tables.gather(2, page_index.expand(len(self.page_tables), -1, -1))
        slots = pages.flatten(1).long() * page_size + positions % page_size  # [pools, rows]
        batch = ForwardBatch(
            self.tokens,
            positions,
            self.attn_metadata,
            caches=self.caches,
            slot_mappings={window: slots[pool] for window, pool in self.pool_by_window.items()},
            state_metadata=self.state_metadata,
            static_shapes=True,
        )
        if decoder.mrope_axes is not None:
            batch = replace(
                batch, mrope_positions=(positions + self.rope_offsets)[:, None].expand(-1, 3)
            )
        hidden = decoder(batch)
        logits = decoder.logits(hidden, decoder.lm_head)
        return sample(
            logits, self.sampling, uniforms, self.truncates, decoder.kernels, decoder.ranks.tp
        )

    def _copy_inputs(self, inputs: DecodeInputs) -> None:
        """Pad the inputs to the batch size, and copy them into the static buffers."""
        width = self.width

        def padded(values: np.ndarray, padding: int = 0) -> np.ndarray:
            all_rows = np.full((self.batch_size, *values.shape[1:]), padding, values.dtype)
            all_rows[: len(values)] = values
            return all_rows

        positions = padded(inputs.positions)[:, None] + np.arange(width, dtype=np.int32)
        sampling_ids = padded(inputs.sampling_ids, len(inputs.samplings)).repeat(width)
        samplings = SamplingTensors.of([*inputs.samplings, Sampling()], torch.device("cpu"))
        uniforms = padded(inputs.uniforms).swapaxes(0, 1)
        copies: list[tuple[Tensor, np.ndarray]] = [
            (self.tokens, padded(inputs.tokens).repeat(width)),
            (self.positions, positions.ravel()),
            *zip(self.page_tables, map(padded, inputs.page_tables), strict=True),
            (self.uniforms[: len(uniforms)], uniforms),
            *zip(self.sampling, (v.numpy()[sampling_ids] for v in samplings), strict=True),
        ]
        if self.decoder.mrope_axes is not None:
            copies.append((self.rope_offsets, padded(inputs.rope_offsets).repeat(width)))
        if self.state_metadata is not None:
            slots = padded(inputs.state_slots, NO_SLOT)
            copies.append((self.state_metadata.sources, slots))
            copies.append((self.state_metadata.destinations, slots))
        for kind, metadata in self.attn_metadata.items():
            if metadata.shared_prefix is None:
                continue
            tiles, num_blocks = shared_keys(
                inputs.page_tables[self.pool_by_window[kind.window]],
                inputs.positions,
                self.batch_size,
                metadata.page_size,
                kind,
            )
            copies.append((metadata.shared_prefix.tiles, tiles))
            copies.append((metadata.shared_prefix.num_blocks, num_blocks))
        for buffer, values in copies:
            buffer.copy_(torch.from_numpy(np.ascontiguousarray(values)))


def _padding_metadata(
    kind: AttentionKind, limits: Limits, batch_size: int, width: int, shares_prefixes: bool,
    device: torch.device,
) -> AttentionMetadata:  # fmt: skip
    """Allocate the attention metadata of a decode batch in which every row is still padding."""
    spans = [Span(0, width, np.zeros(limits.pages_per_sequence))] * batch_size
    metadata = AttentionMetadata.of(
        spans, limits.page_size, kind.queries_per_kv, SMALL_TILE_ROWS, device
    )
    if width > 1:  # the kernels for shared prefixes and long sequences take one token of each
        return metadata
    shared = None
    if shares_prefixes:
        shared = SharedPrefix(
            tiles=metadata.pages.new_zeros(max_tiles(batch_size), 3),
            num_blocks=metadata.pages.new_zeros(batch_size),
        )
    return replace(metadata, max_seq_len=limits.max_positions, shared_prefix=shared)
