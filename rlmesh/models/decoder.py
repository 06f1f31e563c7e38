"""The decoder that the generator, the trainer and the reference all run, on any sharding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import CacheWrite, Rotation
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.models.layers.experts import Experts
from rlmesh.models.layers.linear import Linear, QuantizableModule
from rlmesh.models.layers.transformer import (
    MLP,
    Attention,
    DecoderLayer,
    ForwardContext,
    RMSNorm,
    scaled,
)
from rlmesh.models.spec import ModelSpec
from rlmesh.models.vision.encoder import VisionEncoder
from rlmesh.models.vision.inputs import ImageSlice
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True)
class ForwardBatch:
    """The T packed tokens of one forward pass. All ranks of a TP group are given the same batch."""

    input_ids: Tensor  # [T], int64
    attn_metadata: AttentionMetadata
    logits_indices: Tensor | None = None  # the tokens whose hidden state is wanted; None is all
    kv_cache: Tensor | None = None  # [layers, 2, slots, KV, head_dim], on the generator only
    slot_mapping: Tensor | None = None  # [T], int64: each token's slot in the KV cache
    static_shapes: bool = False  # no shape may depend on the tokens, as in a CUDA graph
    images: Sequence[ImageSlice] = ()
    mrope_positions: Tensor | None = None  # [T, 3], int64; None is the positions in attn_metadata


class Decoder(nn.Module):
    """One rank's shard of a causal language model.

    It is built on the meta device, which is enough to measure it. `allocate` gives it storage.
    """

    cos_sin_cache: Tensor  # [2, positions, head_dim / 2], always fp32
    mrope_axes: Tensor | None  # [head_dim / 2]: which of a token's 3 positions each frequency uses

    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks = Ranks()) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.ranks = ranks
        self.recompute = False  # activation checkpointing, layer by layer
        self.num_kv_heads = max(spec.num_kv_heads // tp.size, 1)  # on this rank
        self.num_queries_per_kv = spec.num_heads // tp.size // self.num_kv_heads
        # Each rank has whole blocks of the vocabulary, so the last ranks' tables end in padding.
        vocab_rows = -(-spec.vocab_size // (VOCAB_BLOCK * tp.size)) * VOCAB_BLOCK
        self.vocab_shard = ShardSpec.split(vocab_rows * tp.size, tp)
        with torch.device("meta"):
            self.embed_tokens = nn.Parameter(torch.empty(vocab_rows, spec.hidden_size))
            self.layers = nn.ModuleList(
                DecoderLayer(spec, kernels, ranks, is_moe=index in spec.moe_layers)
                for index in range(spec.num_layers)
            )
            self.norm = RMSNorm(spec, kernels)
            self.untied_lm_head = (
                None if spec.tied_head else nn.Parameter(torch.empty(vocab_rows, spec.hidden_size))
            )
            self.vision = VisionEncoder(spec, kernels) if spec.vision else None
            if spec.lora_rank:
                self.to(kernels.dtype).requires_grad_(False)
                for linear in self._projections():
                    linear.add_adapters(spec.lora_rank, spec.lora_scale)
        for module in self.fp8_modules():
            module.allocate_fp8(self.device)

    @property
    def lm_head(self) -> Tensor:
        """This rank's rows of the LM head's weight."""
        return self.embed_tokens if self.untied_lm_head is None else self.untied_lm_head

    @property
    def device(self) -> torch.device:
        return self.embed_tokens.device

    def allocate(
        self, device: torch.device, max_positions: int, trainable: bool = False
    ) -> "Decoder":
        """Allocate the weights on `device`, filled with zeros, and return the decoder.

        Weights that are trained are fp32 masters, sharded with FSDP where the ranks call for it.
        """
        if not trainable:
            self.to(self.kernels.dtype).requires_grad_(False)
            for module in self.fp8_modules():
                module.cast_weights_to_fp8()
        elif self.ranks.need_fsdp:
            from rlmesh.parallel.fsdp import apply_fsdp  # slow to import

            layers = list(self.layers)
            apply_fsdp(self, layers, self._experts(), self.ranks, self.kernels.dtype, device)
        self.to_empty(device=device)
        for parameter in self.parameters():
            parameter.detach().zero_()
        for module in self.fp8_modules():
            module.allocate_fp8(device)
        self.cos_sin_cache = _cos_sin_cache(self.spec, max_positions).to(device)
        vision = self.spec.vision
        self.mrope_axes = None
        if vision is not None and vision.mrope_axes:
            self.mrope_axes = torch.tensor(vision.mrope_axes, device=device)
        return self

    def fp8_modules(self) -> list[QuantizableModule]:
        """Return the modules that multiply in FP8, if any. Routers and the LM head never do."""
        return [*self._projections(), *self._experts()] if self.spec.fp8 else []

    def matmul_shapes(self) -> set[tuple[int, int]]:
        """Return the shape [N, K] of every weight that this rank's text model multiplies by."""
        weights = [self.lm_head]
        for experts in self._experts():
            weights += experts.parameters()
        shapes = {(weight.shape[-2], weight.shape[-1]) for weight in weights}
        for linear in self._linears():
            shapes.update(linear.matmul_shapes())
        return shapes

    @contextmanager
    def fused_grad_accumulation(self) -> Iterator[None]:
        """Let linear layers add their weight gradients straight into an existing fp32 `.grad`.

        This is Megatron's gradient accumulation fusion, which saves storing each gradient before
        adding it. Autograd then never sees those gradients, so a forward pass that is made in this
        context must be followed by `backward()`, and not by `torch.autograd.grad`.
        """
        linears = self._linears()
        for linear in linears:
            linear.fuse_grad_accumulation = True
        try:
            yield
        finally:
            for linear in linears:
                linear.fuse_grad_accumulation = False

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Return the final hidden states [rows, D] of the tokens in `batch.logits_indices`."""
        rotation = self._rotation(batch)
        attn_metadata = self.kernels.prepare_attention(batch.attn_metadata)
        recompute = self.recompute and torch.is_grad_enabled()

        residual = scaled(self._embed(batch.input_ids).float(), self.spec.embedding_scale)
        deepstack_features: list[Tensor] = []  # added to the image tokens after the first layers
        if self.vision is not None and not batch.static_shapes:
            residual, image_rows, deepstack_features = self.vision(residual, batch.images)
        hidden = torch.zeros_like(residual, dtype=self.kernels.dtype)
        for index, layer in enumerate(self.layers):
            cache = None
            if batch.kv_cache is not None and batch.slot_mapping is not None:
                keys = batch.kv_cache[index, 0]
                values = batch.kv_cache[index, 1]
                cache = CacheWrite(keys, values, batch.slot_mapping)
            context = ForwardContext(attn_metadata, rotation, cache, batch.static_shapes)
            hidden, residual = layer(hidden, residual, context, recompute)
            if index < len(deepstack_features):
                residual = residual.index_add(0, image_rows, deepstack_features[index])
        hidden, _ = self.norm(hidden, residual)

        if batch.logits_indices is not None:
            # All samples of a group read their prompt's last row. Unlike indexing, F.embedding
            # sums that row's gradient in a fixed order.
            hidden = F.embedding(batch.logits_indices, hidden.float()).to(hidden.dtype)
        return scaled(hidden, self.spec.logit_scale)

    def logits(self, hidden: Tensor, lm_head: Tensor) -> Tensor:
        """Return this rank's logits [rows, V / tp], with -inf past the tokenizer's last id."""
        logits = self.kernels.matmul(hidden, lm_head, None)
        num_valid = max(self.spec.num_token_ids - self.vocab_shard.start, 0)
        logits[:, num_valid:] = -torch.inf
        return logits

    def _rotation(self, batch: ForwardBatch) -> Rotation:
        """Look up each token's cos and sin."""
        cos, sin = self.cos_sin_cache
        if batch.mrope_positions is None or self.mrope_axes is None:
            positions = batch.attn_metadata.positions  # [T]
            return Rotation(cos[positions], sin[positions])
        positions = batch.mrope_positions[:, self.mrope_axes]  # [T, head_dim / 2]
        return Rotation(cos.gather(0, positions), sin.gather(0, positions))

    def _embed(self, input_ids: Tensor) -> Tensor:
        """Look up the embeddings. A TP rank contributes zeros for the ids that it does not hold."""
        rows = input_ids - self.vocab_shard.start
        clamped_rows = rows.clamp(0, self.vocab_shard.size - 1)
        embeddings = F.embedding(clamped_rows, self.embed_tokens).to(self.kernels.dtype)
        is_local = rows == clamped_rows
        return self.ranks.tp.all_reduce(embeddings * is_local[:, None])

    def _linears(self) -> list[Linear]:
        return [module for module in self.modules() if isinstance(module, Linear)]

    def _experts(self) -> list[Experts]:
        return [module for module in self.modules() if isinstance(module, Experts)]

    def _projections(self) -> list[Linear]:
        """Return the linear layers of attention and of dense MLPs, which leaves out the routers."""
        blocks = [module for module in self.modules() if isinstance(module, Attention | MLP)]
        return [
            child for block in blocks for child in block.children() if isinstance(child, Linear)
        ]


def _cos_sin_cache(spec: ModelSpec, max_positions: int) -> Tensor:
    """Return RoPE's cos and sin for every position: fp32 [2, max_positions, head_dim / 2]."""
    # The angles are rounded to fp32, as they were when the model was trained.
    positions = np.arange(max_positions, dtype=np.float32)
    frequencies = np.array(spec.rope_frequencies, np.float32)
    angles = np.outer(positions, frequencies).astype(np.float64)
    cos_sin = np.stack([np.cos(angles), np.sin(angles)]) * spec.rope_scale
    return torch.from_numpy(cos_sin).float()
