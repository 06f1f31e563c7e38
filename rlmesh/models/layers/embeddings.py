"""Embedding tables, whose rows are sharded over TP, and Gemma 4's embeddings for each layer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmesh.kernels.ordered import sum_into_rows
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.softmax import VOCAB_BLOCK
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location
from rlmesh.models.layers.norm import NormSpec, RMSNorm
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardSpec


def table_shard(vocab_size: int, tp: RankGroup) -> ShardSpec:
    """Return a rank's rows of a table. They are whole blocks, so the last ranks' end in padding."""
    num_rows = -(-vocab_size // (VOCAB_BLOCK * tp.size)) * VOCAB_BLOCK
    return ShardSpec.split(num_rows * tp.size, tp)._replace(total=vocab_size)


class _Lookup(torch.autograd.Function):
    """The table's rows in `dtype`, and zeros for the row after its last. Its gradient is fp32."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, table: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.size = len(table)
        is_local = rows < len(table)
        return F.embedding(rows * is_local, table).to(dtype) * is_local[:, None]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[None, Tensor, None]:
        (rows,) = ctx.saved_tensors
        d_table = sum_into_rows(d_out.float(), rows, ctx.size + 1, skipped_row=ctx.size)
        return None, d_table[: ctx.size], None


def embed(
    input_ids: Tensor, table: Tensor, shard: ShardSpec, tp: RankGroup, dtype: torch.dtype
) -> Tensor:
    """Look up the embeddings. A TP rank contributes zeros for the ids that it does not hold."""
    rows = input_ids - shard.start
    rows = rows.masked_fill((rows < 0) | (rows >= shard.size), shard.size)
    return tp.all_reduce(_Lookup.apply(rows, table, dtype))


@dataclass(frozen=True, kw_only=True)
class LayerEmbeddingsSpec:
    names: tuple[str, ...]  # for each layer, under which it finds its embedding among its inputs
    vocab_size: int  # rows of its table, which may have more than the main one
    hidden_size: int
    size: int  # of one layer's embedding
    norm_eps: float


class LayerEmbeddings(nn.Module):
    """Gives each layer an embedding of the token: a table's, plus a projection of the main one."""

    def __init__(self, spec: LayerEmbeddingsSpec, kernels: Kernels, tp: RankGroup) -> None:
        super().__init__()
        self.spec = spec
        self.vocab_shard = table_shard(spec.vocab_size, tp)
        self.kernels = kernels
        self.tp = tp
        width = len(spec.names) * spec.size
        self.table = nn.Parameter(torch.empty(self.vocab_shard.size, width))
        self.projection = Linear(spec.hidden_size, [ShardSpec.split(width, tp)], False, kernels, tp)
        norm = NormSpec(name="per_layer_projection_norm", size=spec.size, eps=spec.norm_eps)
        self.norm = RMSNorm(norm, kernels, tp)

    def forward(self, input_ids: Tensor, embeddings: Tensor) -> dict[str, Tensor]:
        """Return each layer's embeddings [T, size], given the scaled main embeddings [T, D]."""
        spec = self.spec
        dtype = self.kernels.dtype
        by_layer = (len(spec.names), spec.size)
        own_columns = self.projection((embeddings * spec.hidden_size**-0.5).to(dtype))
        projected = self.tp.all_gather_columns(own_columns).unflatten(1, by_layer)
        looked_up = embed(input_ids, self.table, self.vocab_shard, self.tp, dtype)
        total = looked_up.unflatten(1, by_layer).float() * spec.size**0.5
        total = (total + self.norm.normalize(projected)) * 0.5**0.5
        return dict(zip(spec.names, total.to(dtype).unbind(1), strict=True))

    def locations(self) -> Iterator[Location]:
        yield Location("embed_tokens_per_layer.weight", self.table, 0, self.vocab_shard)
        yield from self.projection.locations("per_layer_model_projection")
        yield from self.norm.locations()

    def activation_bytes_per_token(self) -> int:
        """Return an upper estimate of its results, their gradients and its fp32 temporaries."""
        return 20 * self.table.shape[1]
