"""The decoder that the generator, the trainer and the reference all run, on any sharding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlmesh.kernels import quantize
from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import CacheWrite, QKNorm, Rotation
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.models.layers.experts import Experts, MixtureOfExperts
from rlmesh.models.layers.linear import Linear, Matrices, Shard
from rlmesh.models.spec import ModelSpec
from rlmesh.models.vision.encoder import Vision
from rlmesh.models.vision.inputs import Part
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True)
class ForwardBatch:
    """Packed tokens, for one forward pass. All ranks of a `tp` group are given the same."""

    input_ids: Tensor  # [T], int64
    attn_metadata: AttentionMetadata
    logits_indices: Tensor | None = None  # the rows whose hidden state is wanted; None is all
    kv_cache: Tensor | None = (
        None  # [layers, 2, slots, KV, head_dim]: the generator's keys and values
    )
    slot_mapping: Tensor | None = None  # [T], int64: where in the cache each token belongs
    static_shapes: bool = False  # no shape may depend on the tokens, as in a CUDA graph
    images: Sequence[Part] = ()
    mrope_positions: Tensor | None = (
        None  # [T, 3], int64: RoPE's positions, if not those of the layout
    )


@dataclass(frozen=True)
class _Context:
    """What a layer needs besides its input."""

    layout: Any  # as the kernels arrange it
    rotation: Rotation
    cache: CacheWrite | None
    static_shapes: bool


class Norm(nn.Module):
    def __init__(self, spec: ModelSpec, kernels: Kernels, feeds_matmul: bool) -> None:
        super().__init__()
        self.spec, self.kernels, self.options = (
            spec,
            kernels,
            kernels.quantizing if feeds_matmul else {},
        )
        self.weight = nn.Parameter(torch.empty(spec.hidden_size))

    def forward(self, update: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        weight, spec = self.weight.to(update.dtype), self.spec
        return self.kernels.add_rms_norm(
            _times(update, spec.residual_scale), residual, weight, spec.norm_eps, **self.options
        )


class Attention(nn.Module):
    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        self.spec, self.kernels, self.tp = spec, kernels, ranks.tp
        queries = Shard.of(spec.num_heads * spec.head_dim, ranks.tp)
        keys = Shard.of(spec.num_kv_heads * spec.head_dim, ranks.tp, ranks.kv_copies)
        self.qkv = Linear(spec.hidden_size, [queries, keys, keys], spec.qkv_bias, kernels, ranks.tp)
        self.qk_norm = nn.Parameter(torch.empty(2, spec.head_dim)) if spec.qk_norm else None
        self.out = Linear(
            queries.total, [Shard.of(spec.hidden_size, ranks.tp)], spec.out_bias, kernels, ranks.tp
        )

    def forward(self, x: Tensor, context: _Context) -> Tensor:
        spec, tp, norm = self.spec, self.tp, None
        if self.qk_norm is not None:
            norm = QKNorm(self.qk_norm.to(x.dtype), spec.norm_eps)
        qkv = self.qkv(x).unflatten(1, (-1, spec.head_dim))  # this rank's [T, H + 2 KV, head_dim]
        q, k, v = self.kernels.rope(
            qkv, spec.num_heads // tp.size, context.rotation, norm, context.cache
        )
        heads = self.kernels.attention(q, k, v, context.layout, spec.attention_scale)
        return tp.all_gather_columns(self.out(tp.all_gather_columns(heads.flatten(1))))


class MLP(nn.Module):
    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        self.kernels, self.tp = kernels, ranks.tp
        inner, outer = (
            Shard.of(spec.intermediate_size, ranks.tp),
            Shard.of(spec.hidden_size, ranks.tp),
        )
        self.gate_up = Linear(spec.hidden_size, [inner, inner], spec.mlp_bias, kernels, ranks.tp)
        self.down = Linear(spec.intermediate_size, [outer], spec.mlp_bias, kernels, ranks.tp)

    def forward(self, x: Tensor, static_shapes: bool) -> Tensor:
        options = self.kernels.quantizing if self.tp.size == 1 else {}  # or after the gather
        x = self.tp.all_gather_columns(self.kernels.swiglu(self.gate_up(x), **options))
        return self.tp.all_gather_columns(self.down(x))


class Layer(nn.Module):
    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks, sparse: bool) -> None:
        super().__init__()
        self.attention_norm, self.attention = (
            Norm(spec, kernels, True),
            Attention(spec, kernels, ranks),
        )
        self.mlp_norm = Norm(spec, kernels, not sparse)
        self.mlp = (MixtureOfExperts if sparse else MLP)(spec, kernels, ranks)

    def forward(
        self, update: Tensor, residual: Tensor, context: _Context, recompute: bool
    ) -> tuple[Tensor, Tensor]:
        """`update` [T, D] is the last block's output, which the next norm adds to `residual`."""
        if not recompute:
            return self._blocks(update, residual, context)
        # Stopping early would leave the experts, which FSDP wraps on their own, in mid-call.
        return checkpoint(
            self._blocks, update, residual, context, use_reentrant=False,
            preserve_rng_state=False, early_stop=isinstance(self.mlp, MLP),
        )  # fmt: skip

    def _blocks(self, update: Tensor, residual: Tensor, context: _Context) -> tuple[Tensor, Tensor]:
        x, residual = self.attention_norm(update, residual)
        x, residual = self.mlp_norm(self.attention(x, context), residual)
        return self.mlp(x, context.static_shapes), residual


class Decoder(nn.Module):
    """One rank's shard of a model. It is built without storage, and `allocate` gives it some."""

    rotations: Tensor  # [2, positions, head_dim / 2]: cos and sin, always fp32
    mrope_axes: Tensor | None  # [head_dim / 2]: which of a token's three positions turns each pair

    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks = Ranks()) -> None:
        super().__init__()
        self.spec, self.kernels, self.ranks = spec, kernels, ranks
        self.recompute = False
        self.num_kv_heads = max(spec.num_kv_heads // ranks.tp.size, 1)
        self.num_queries_per_kv = (
            spec.num_heads // ranks.tp.size // self.num_kv_heads
        )  # query heads to each
        # Each rank has whole blocks of the vocabulary, so the last ones' tables end in padding.
        rows = -(-spec.vocab_size // (VOCAB_BLOCK * ranks.tp.size)) * VOCAB_BLOCK
        self.vocab_shard = Shard.of(rows * ranks.tp.size, ranks.tp)
        with torch.device("meta"):
            self.embedding = nn.Parameter(torch.empty(rows, spec.hidden_size))
            self.layers = nn.ModuleList(
                Layer(spec, kernels, ranks, index in spec.moe_layers)
                for index in range(spec.num_layers)
            )
            self.norm = Norm(spec, kernels, False)
            self.untied_head = (
                None if spec.tied_head else nn.Parameter(torch.empty(rows, spec.hidden_size))
            )
            self.vision = Vision(spec, kernels) if spec.vision else None
            if spec.lora_rank:
                self.to(kernels.dtype).requires_grad_(False)
                for linear in (m for m in self.matrices() if isinstance(m, Linear)):
                    linear.add_adapters(spec.lora_rank, spec.lora_scale)
        for module in self.fp8_modules():
            module.allocate_fp8(self.device)

    def matrices(self) -> list[Matrices]:
        """Those of attention, MLPs and experts, and not the routers."""
        blocks = (m for m in self.modules() if isinstance(m, Attention | MLP))
        linears = [m for block in blocks for m in block.children() if isinstance(m, Linear)]
        return [*linears, *(m for m in self.modules() if isinstance(m, Experts))]

    def fp8_modules(self) -> list[Matrices]:
        return self.matrices() if self.spec.fp8 else []

    def allocate(
        self, device: torch.device, max_positions: int, trainable: bool = False
    ) -> "Decoder":
        """Zero the weights on `device`. Those that are to be trained are fp32."""
        if not trainable:
            self.to(self.kernels.dtype).requires_grad_(False)
            for weight in (m.get_parameter(name) for m in self.fp8_modules() for name in m.rows):
                weight.data = weight.data.to(quantize.DTYPE)
        elif self.ranks.need_fsdp:
            from rlmesh.parallel.fsdp import apply_fsdp

            experts = [m for m in self.modules() if isinstance(m, Experts)]
            apply_fsdp(self, list(self.layers), experts, self.ranks, self.kernels.dtype, device)
        for parameter in self.to_empty(device=device).parameters():
            parameter.detach().zero_()
        for module in self.fp8_modules():
            module.allocate_fp8(device)
        # The angle is rounded to fp32 as it was when the model was trained.
        frequencies = np.array(self.spec.rope_frequencies, np.float32)
        angles = np.outer(np.arange(max_positions, dtype=np.float32), frequencies).astype(
            np.float64
        )
        rotations = np.stack([np.cos(angles), np.sin(angles)]) * self.spec.rope_scale
        self.rotations = torch.from_numpy(rotations).float().to(device)
        axes = self.spec.vision and self.spec.vision.mrope_axes
        self.mrope_axes = torch.tensor(axes, device=device) if axes else None
        return self

    @property
    def lm_head(self) -> Tensor:
        return self.embedding if self.untied_head is None else self.untied_head

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    def matmul_shapes(self) -> set[tuple[int, int]]:
        weights = [
            self.lm_head,
            *(w for m in self.modules() if isinstance(m, Experts) for w in m.parameters()),
        ]
        shapes = {
            shape for m in self.modules() if isinstance(m, Linear) for shape in m.matmul_shapes()
        }
        return shapes | {(weight.shape[-2], weight.shape[-1]) for weight in weights}

    def forward(self, batch: ForwardBatch) -> Tensor:
        """The final hidden states of `batch.logits_indices`: [rows, D]."""
        rotation = self._rotation(batch)
        layout, recompute = (
            self.kernels.prepare_attention(batch.attn_metadata),
            self.recompute and torch.is_grad_enabled(),
        )
        residual = _times(self._embed(batch.input_ids).float(), self.spec.embedding_scale)
        rows, deep = batch.input_ids, list[Tensor]()
        if self.vision is not None and not batch.static_shapes:
            residual, rows, deep = self.vision(residual, batch.images)
        update = torch.zeros_like(residual, dtype=self.kernels.dtype)
        for index, layer in enumerate(self.layers):
            cache = None
            if batch.kv_cache is not None and batch.slot_mapping is not None:
                cache = CacheWrite(
                    batch.kv_cache[index, 0], batch.kv_cache[index, 1], batch.slot_mapping
                )
            context = _Context(layout, rotation, cache, batch.static_shapes)
            update, residual = layer(update, residual, context, recompute)
            if index < len(deep):
                residual = residual.index_add(0, rows, deep[index])
        hidden, _ = self.norm(update, residual)
        if batch.logits_indices is not None:
            # A group reads its prompt's last row. Embedding sums that gradient in a fixed order.
            hidden = F.embedding(batch.logits_indices, hidden.float()).to(hidden.dtype)
        return _times(hidden, self.spec.logit_scale)

    def logits(self, hidden: Tensor, head: Tensor) -> Tensor:
        """This rank's columns of the logits, and -inf past the tokenizer's last id."""
        logits = self.kernels.matmul(hidden, head, None)
        logits[:, max(self.spec.num_token_ids - self.vocab_shard.start, 0) :] = -torch.inf
        return logits

    def _rotation(self, batch: ForwardBatch) -> Rotation:
        if batch.mrope_positions is None or self.mrope_axes is None:
            return Rotation(*(table[batch.attn_metadata.positions] for table in self.rotations))
        positions = batch.mrope_positions[:, self.mrope_axes]
        return Rotation(*(table.gather(0, positions) for table in self.rotations))

    def _embed(self, tokens: Tensor) -> Tensor:
        rows = tokens - self.vocab_shard.start
        nearest = rows.clamp(0, self.vocab_shard.size - 1)
        found = F.embedding(nearest, self.embedding).to(self.kernels.dtype)
        return self.ranks.tp.all_reduce(found * (rows == nearest)[:, None])


def _times(x: Tensor, factor: float) -> Tensor:
    return x if factor == 1 else x * factor
