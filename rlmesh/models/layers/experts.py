"""The mixture-of-experts block. A token's route depends on its own hidden state alone."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmesh.kernels.ordered import ordered_sum
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.models.layers.linear import Linear, Matrices, Shard
from rlmesh.models.spec import ModelSpec
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharding import Ranks


class _GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, kernels: Kernels, fp8: Quantized | None
    ) -> Tensor:
        ctx.kernels, ctx.weight_dtype = kernels, weights.dtype
        ctx.save_for_backward(x, weights := weights if fp8 else weights.to(x.dtype), ends)
        return (
            kernels.fp8_grouped_matmul(x, fp8, ends)
            if fp8
            else kernels.grouped_matmul(x, weights, ends)
        )

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, ends = ctx.saved_tensors
        d_weights = None
        if ctx.needs_input_grad[1]:
            d_weights = ctx.kernels.grouped_weight_grad(grad, x, ends, ctx.weight_dtype)
        d_x = ctx.kernels.grouped_matmul(grad, weights.to(x.dtype).mT, ends)
        return d_x, d_weights, None, None, None


class _Spread(torch.autograd.Function):
    """x at `sources`, among which its row t stands at places[t] and counts nowhere else."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sources: Tensor, places: Tensor, kernels: Kernels) -> Tensor:
        ctx.places, ctx.kernels = places, kernels
        return x.index_select(0, sources)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        ones = torch.ones_like(ctx.places, dtype=ctx.kernels.compute_dtype)
        return ctx.kernels.combine(grad, ctx.places, ones), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, places: Tensor, weights: Tensor, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(rows, places, weights)
        return kernels.combine(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, places, weights = ctx.saved_tensors
        grad, d_rows = grad[:, None].to(weights.dtype), torch.zeros_like(rows)
        d_rows[places] = (grad * weights[..., None]).to(rows.dtype)
        return d_rows, None, (rows[places] * grad).sum(2), None


class Experts(Matrices):
    """This rank's experts."""

    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks) -> None:
        widths = (
            [2 * spec.moe_intermediate_size]
            if spec.stacked_experts
            else [spec.moe_intermediate_size] * 2
        )
        gate_up, down = (
            [Shard.of(width, RankGroup()) for width in widths],
            Shard.of(spec.hidden_size, RankGroup()),
        )
        super().__init__({"gate_up": gate_up, "down": [down]}, RankGroup())
        self.kernels, self.shard = kernels, Shard.of(spec.num_experts, ranks.ep)
        self.gate_up = nn.Parameter(
            torch.empty(self.shard.size, 2 * spec.moe_intermediate_size, spec.hidden_size)
        )
        self.down = nn.Parameter(
            torch.empty(self.shard.size, spec.hidden_size, spec.moe_intermediate_size)
        )

    def forward(self, x: Tensor, experts: Tensor) -> tuple[Tensor, Tensor]:
        """Each row of x through its experts [T, k]: the outputs, and where each is among them.

        The output is undefined for an expert that is one past the last.
        """
        places, order, ends = self.kernels.sort(experts.flatten(), self.shard.size)
        places = places.view_as(experts)
        x = _Spread.apply(x, order // experts.shape[1], places, self.kernels)
        x = _GroupedMatmul.apply(x, self.gate_up, ends, self.kernels, self.fp8.get("gate_up"))
        x = self.kernels.swiglu(x, **self.kernels.quantizing)
        return _GroupedMatmul.apply(x, self.down, ends, self.kernels, self.fp8.get("down")), places


class MixtureOfExperts(nn.Module):
    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        self.spec, self.kernels, self.ranks = spec, kernels, ranks
        whole = Shard.of(spec.num_experts, ranks.tp, copies=ranks.tp)
        self.router = Linear(spec.hidden_size, [whole], False, kernels, ranks.tp)
        self.experts = Experts(spec, kernels, ranks)

    def forward(self, x: Tensor, static_shapes: bool) -> Tensor:
        """The ranks of `tp`, which all have x [T, D], each see a share of its tokens through."""
        tp, T = self.ranks.tp, len(x)
        if tp.size > 1:
            share = -(-T // tp.size)
            x = F.pad(x, (0, 0, 0, share * tp.size - T)).narrow(0, tp.rank * share, share)
        weights, experts = self._route(x)
        if self.ranks.ep.size == 1:
            outputs, places = self.experts(x, experts)
        else:
            outputs, places = self._dispatch(x, experts, static_shapes)
        # Summed in routing order, on the token's own rank.
        return tp.all_gather(_Combine.apply(outputs, places, weights, self.kernels)).flatten(0, 1)[
            :T
        ]

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Weights and experts [T, k], the best first. A tie goes to the lower index."""
        k, logits = self.spec.experts_per_token, self.router(x)
        ranked, experts = (logits + 0.0).sort(dim=1, descending=True, stable=True)  # no -0.0
        ranked = (ranked[:, :k] if self.spec.normalize_routing else ranked).to(
            self.kernels.compute_dtype
        )
        masses = torch.exp(ranked - ranked[:, :1].detach())
        return masses[:, :k] / ordered_sum(masses), experts[:, :k]

    def _dispatch(self, x: Tensor, experts: Tensor, static_shapes: bool) -> tuple[Tensor, Tensor]:
        """As `Experts`, but a row's copies go to their experts' ranks and back."""
        ep, per_rank, (T, k) = self.ranks.ep, self.experts.shard.size, experts.shape
        owners = experts.flatten() // per_rank
        places, _, ends = self.kernels.sort(owners, ep.size)
        counts = ends.diff(prepend=ends.new_zeros(1))
        if static_shapes:  # room for the most that one rank could get, so nothing is counted
            room = T * min(k, per_rank)
            places = places - (ends - counts)[owners] + owners * room
            sent = received = [room] * ep.size
        else:
            each = [1] * ep.size
            sent, received = counts.tolist(), ep.all_to_all(counts, each, each).tolist()

        def placed(values: Tensor, spare: int) -> Tensor:
            return values.new_full((sum(sent),), spare).index_copy_(0, places, values)

        sources = placed(torch.arange(T * k, device=x.device) // k, 0)
        wanted = ep.all_to_all(placed(experts.flatten() % per_rank, per_rank), sent, received)
        rows = _Spread.apply(x, sources, places.view(T, k), self.kernels)
        outputs, at = self.experts(ep.all_to_all(rows, sent, received), wanted[:, None])
        return ep.all_to_all(outputs.index_select(0, at[:, 0]), received, sent), places.view(T, k)
