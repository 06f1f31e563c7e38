"""The mixture-of-experts block. A token's routing depends on its own hidden state alone.

Shapes: T tokens, k experts for each token, D the hidden size, E this rank's experts.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlmesh.kernels.ordered import ordered_sum
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.models.layers.block import Block, BlockSpec, ForwardContext
from rlmesh.models.layers.linear import Linear, QuantizableModule
from rlmesh.models.layers.locations import Location
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class MoESpec(BlockSpec):
    name: str = "mlp"
    intermediate_size: int  # of one expert
    num_experts: int
    experts_per_token: int
    normalize_routing: bool = True  # the chosen experts' weights add up to 1
    router_name: str = "gate"
    # If the folder has one tensor for all experts: the names of that for gate and up, and for down.
    stacked_names: tuple[str, str] | None = None

    def build(self, kernels: Kernels, ranks: Ranks) -> "MixtureOfExperts":
        return MixtureOfExperts(self, kernels, ranks)

    def sharded_sizes(self) -> dict[str, int]:
        return {}

    def expert_count(self) -> int:
        return self.num_experts

    def num_parameters(self, active_only: bool) -> int:
        num_experts = self.experts_per_token if active_only else self.num_experts
        return (self.num_experts + 3 * num_experts * self.intermediate_size) * self.hidden_size


class _GroupedMatmul(torch.autograd.Function):
    """Multiplies rows that are sorted by expert, each by its expert's weight.

    As in a linear layer, master weights are rounded on the way in and get an unrounded gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        expert_ends: Tensor,
        kernels: Kernels,
        fp8_weights: Quantized | None,
        fp8_x: Quantized | None,
    ) -> Tensor:
        ctx.kernels = kernels
        ctx.weight_dtype = weights.dtype
        if fp8_weights is not None:
            ctx.save_for_backward(x, weights, expert_ends)
            return kernels.fp8_grouped_matmul(x, fp8_weights, expert_ends, fp8_x)
        weights = weights.to(x.dtype)
        ctx.save_for_backward(x, weights, expert_ends)
        return kernels.grouped_matmul(x, weights, expert_ends)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, expert_ends = ctx.saved_tensors
        kernels = ctx.kernels
        d_weights = None
        if ctx.needs_input_grad[1]:
            d_weights = kernels.grouped_weight_grad(d_out, x, expert_ends, ctx.weight_dtype)
        d_x = kernels.grouped_matmul(d_out, weights.to(x.dtype).mT, expert_ends)
        return d_x, d_weights, None, None, None, None


class _Permute(torch.autograd.Function):
    """Returns x[source_tokens], in which token t's copies are the rows token_rows[t].

    The backward pass adds those rows in a fixed order. Any other row is padding, and is ignored.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, source_tokens: Tensor, token_rows: Tensor, kernels: Kernels
    ) -> Tensor:
        ctx.token_rows = token_rows
        ctx.kernels = kernels
        return x.index_select(0, source_tokens)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        kernels = ctx.kernels
        ones = torch.ones_like(ctx.token_rows, dtype=kernels.compute_dtype)
        return kernels.combine(d_out, ctx.token_rows, ones), None, None, None


class _Combine(torch.autograd.Function):
    """Adds up each token's rows of the experts' outputs, times its routing weights [T, k]."""

    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, token_rows: Tensor, weights: Tensor, kernels: Kernels
    ) -> Tensor:
        ctx.save_for_backward(outputs, token_rows, weights)
        return kernels.combine(outputs, token_rows, weights)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        outputs, token_rows, weights = ctx.saved_tensors
        d_out = d_out[:, None].to(weights.dtype)  # [T, 1, D]
        d_outputs = torch.zeros_like(outputs)
        d_outputs[token_rows] = (d_out * weights[..., None]).to(outputs.dtype)
        d_weights = (outputs[token_rows] * d_out).sum(2)
        return d_outputs, None, d_weights, None


class Experts(QuantizableModule):
    """This rank's experts: SwiGLU MLPs whose weights are stacked on a first dimension."""

    def __init__(self, spec: MoESpec, kernels: Kernels, ranks: Ranks) -> None:
        hidden_size = spec.hidden_size
        intermediate_size = spec.intermediate_size
        # FP8 blocks follow the folder's tensors, in which gate and up are either one or two.
        if spec.stacked_names:
            gate_up_shards = [ShardSpec.replicated(2 * intermediate_size)]
        else:
            gate_up_shards = [ShardSpec.replicated(intermediate_size)] * 2
        down_shards = [ShardSpec.replicated(hidden_size)]
        super().__init__({"gate_up_proj": gate_up_shards, "down_proj": down_shards}, RankGroup())
        self.kernels = kernels
        self.spec = spec
        self.shard = ShardSpec.split(spec.num_experts, ranks.ep)
        num_experts = self.shard.size
        self.gate_up_proj = nn.Parameter(
            torch.empty(num_experts, 2 * intermediate_size, hidden_size)
        )
        self.down_proj = nn.Parameter(torch.empty(num_experts, hidden_size, intermediate_size))

    def forward(self, x: Tensor, expert_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Run each token of x [T, D] through its experts, `expert_ids` [T, k].

        Returns the outputs [T * k, D], sorted by expert, and each token's rows of them [T, k].
        The id E marks padding, whose output is undefined.
        """
        kernels = self.kernels
        token_rows, order, expert_ends = kernels.sort(expert_ids.flatten(), self.shard.size)
        token_rows = token_rows.view_as(expert_ids)
        x = _Permute.apply(x, order // expert_ids.shape[1], token_rows, kernels)
        x = _GroupedMatmul.apply(
            x, self.gate_up_proj, expert_ends, kernels, self.fp8.get("gate_up_proj"), None
        )
        fp8_x = kernels.fp8_buffer(len(x), x.shape[1] // 2, x.device)
        x = kernels.swiglu(x, fp8_x)
        x = _GroupedMatmul.apply(
            x, self.down_proj, expert_ends, kernels, self.fp8.get("down_proj"), fp8_x
        )
        return x, token_rows

    def locations(self) -> Iterator[Location]:
        """Yield the experts' tensors, with names relative to their block's."""
        gate_up = self.gate_up_proj
        down = self.down_proj
        if self.spec.stacked_names:
            for name, parameter in zip(self.spec.stacked_names, (gate_up, down), strict=True):
                yield Location(name, parameter, 0, self.shard)
            return
        up_shard = ShardSpec.replicated(self.spec.intermediate_size)
        down_shard = ShardSpec.replicated(self.spec.hidden_size)
        gate_rows = slice(up_shard.size)
        up_rows = slice(up_shard.size, None)
        for index in range(self.shard.size):
            name = f"experts.{self.shard.start + index}"
            yield Location(f"{name}.gate_proj.weight", gate_up, index, up_shard, gate_rows)
            yield Location(f"{name}.up_proj.weight", gate_up, index, up_shard, up_rows)
            yield Location(f"{name}.down_proj.weight", down, index, down_shard, slice(None))


class MixtureOfExperts(Block):
    """A top-k router, which every rank has whole, and experts that are sharded over EP."""

    takes_fp8_input = False  # the router is not quantised, and the experts get permuted tokens

    def __init__(self, spec: MoESpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        self.tp = ranks.tp
        self.ep = ranks.ep
        self.num_local_experts = spec.num_experts // ranks.ep.size
        router_shard = ShardSpec.replicated(spec.num_experts, ranks.tp)
        self.router = Linear(spec.hidden_size, [router_shard], False, kernels, ranks.tp)
        self.experts = Experts(spec, kernels, ranks)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        """Return the block's output for x [T, D].

        All TP ranks have the same x. Each handles a share of its tokens, and then they all-gather.
        """
        tp = self.tp
        num_tokens = len(x)
        if tp.size > 1:
            tokens_per_rank = -(-num_tokens // tp.size)
            x = F.pad(x, (0, 0, 0, tokens_per_rank * tp.size - num_tokens))
            x = x.narrow(0, tp.rank * tokens_per_rank, tokens_per_rank)
        weights, expert_ids = self._route(x)
        if self.ep.size == 1:
            outputs, token_rows = self.experts(x, expert_ids)
        else:
            outputs, token_rows = self._dispatch(x, expert_ids, context.static_shapes)
        # A token's outputs are summed on its own rank, in routing order, so EP changes no bit.
        combined = _Combine.apply(outputs, token_rows, weights, self.kernels)
        return tp.all_gather(combined).flatten(0, 1)[:num_tokens]

    def locations(self) -> Iterator[Location]:
        yield from self.router.locations(self.spec.router_name)
        yield from self.experts.locations()

    def projections(self) -> list[Linear]:
        return []

    def activation_bytes_per_token(self) -> int:
        # A token is copied for each of its experts, there and back. That is doubled here, as the
        # experts' loads are uneven.
        per_expert = 6 * self.spec.hidden_size + 6 * self.spec.intermediate_size
        return 2 * self.spec.experts_per_token * per_expert // self.tp.size

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return routing weights and expert ids [T, k], best first. A tie goes to the lower id."""
        k = self.spec.experts_per_token
        logits = self.router(x) + 0.0  # this turns -0.0 into 0.0, so that the two tie in a sort
        logits, expert_ids = logits.sort(dim=1, descending=True, stable=True)
        if self.spec.normalize_routing:
            logits = logits[:, :k]
        logits = logits.to(self.kernels.compute_dtype)
        exps = torch.exp(logits - logits[:, :1].detach())
        return exps[:, :k] / ordered_sum(exps), expert_ids[:, :k]

    def _dispatch(
        self, x: Tensor, expert_ids: Tensor, static_shapes: bool
    ) -> tuple[Tensor, Tensor]:
        """Send each token to its experts' ranks, and return what `Experts.forward` would."""
        ep = self.ep
        num_local = self.num_local_experts
        T, k = expert_ids.shape
        target_ranks = expert_ids.flatten() // num_local
        send_rows, _, rank_ends = self.kernels.sort(target_ranks, ep.size)
        counts = rank_ends.diff(prepend=rank_ends.new_zeros(1))
        if static_shapes:
            # Pad to the most that one rank could get, so that the host need not read the counts.
            capacity = T * min(k, num_local)
            rank_starts = rank_ends - counts
            send_rows = send_rows - rank_starts[target_ranks] + target_ranks * capacity
            send_counts = [capacity] * ep.size
            recv_counts = send_counts
        else:
            one_each = [1] * ep.size
            send_counts = counts.tolist()
            recv_counts = ep.all_to_all(counts, one_each, one_each).tolist()

        def in_send_order(values: Tensor, padding: int) -> Tensor:
            return values.new_full((sum(send_counts),), padding).index_copy_(0, send_rows, values)

        token_rows = send_rows.view(T, k)
        source_tokens = in_send_order(torch.arange(T * k, device=x.device) // k, padding=0)
        send_ids = in_send_order(expert_ids.flatten() % num_local, padding=num_local)
        recv_ids = ep.all_to_all(send_ids, send_counts, recv_counts)
        send_x = _Permute.apply(x, source_tokens, token_rows, self.kernels)
        outputs, output_rows = self.experts(
            ep.all_to_all(send_x, send_counts, recv_counts), recv_ids[:, None]
        )
        in_recv_order = outputs.index_select(0, output_rows[:, 0])
        return ep.all_to_all(in_recv_order, recv_counts, send_counts), token_rows
