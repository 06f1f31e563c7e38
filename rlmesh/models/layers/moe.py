"""The mixture-of-experts block. A token's routing depends on its own hidden state alone.

Shapes: T tokens, k experts for each token, D the hidden size.
"""

import logging
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rlmesh.errors import ConfigError
from rlmesh.kernels.ordered import broadcast
from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.router import Routing, route_torch
from rlmesh.kernels.routing import combine_backward_torch
from rlmesh.kernels.swiglu import SIGMOID
from rlmesh.models.layers.block import Block, BlockSpec, ForwardContext
from rlmesh.models.layers.expert_gradients import NO_MICROBATCH
from rlmesh.models.layers.experts import STACKED_NAMES, Experts, ExpertsSpec
from rlmesh.models.layers.linear import Linear
from rlmesh.models.layers.locations import Location, replicated, under
from rlmesh.models.layers.mlp import MLP, MLPSpec
from rlmesh.models.layers.permute import Combine, Permute
from rlmesh.parallel.sharded_tensor import ShardSpec
from rlmesh.parallel.sharding import Ranks

logger = logging.getLogger(__name__)

SCORE_BIAS_NAME = "e_score_correction_bias"


@dataclass(frozen=True, kw_only=True)
class MoESpec(ExpertsSpec, BlockSpec):
    name: str = "mlp"
    # Sigmoid scoring has a fixed bias, which the model must list as carried.
    routing: Routing
    router_name: str = "gate"
    router_bias: bool = False
    fp32_logits: bool = False  # the router's logits are not rounded to bf16
    # The fused kernels round differently from torch's, with which some families were released.
    fused_routing: bool = True
    shared: MLPSpec | None = None  # an expert for every token
    shared_gate_name: str | None = None  # a projection whose sigmoid weights the shared expert

    def build(self, kernels: Kernels, ranks: Ranks) -> "MixtureOfExperts":
        return MixtureOfExperts(self, kernels, ranks)

    def matching(self, stored_names: Set[str]) -> "MoESpec":
        if STACKED_NAMES[0] in stored_names:
            return replace(self, stacked_names=STACKED_NAMES)
        if "experts.0.gate_proj.weight" in stored_names and not self.bias:
            return replace(self, stacked_names=None)
        return self

    def sharded_sizes(self) -> dict[str, int]:
        return self.shared.sharded_sizes() if self.shared else {}

    def expert_count(self) -> int:
        return self.num_experts

    def check_fp8_export(self) -> None:
        if self.bias:
            raise ConfigError(
                "export_precision='fp8' is not supported for experts with biases, such as "
                "gpt-oss's, as transformers cannot load them; use 'bf16'"
            )
        if self.stacked_names == STACKED_NAMES:
            logger.warning(
                "transformers ignores the scales of this FP8 export's stacked experts on a CPU; "
                "for that, run again with the same out and export_precision='bf16'"
            )

    def num_parameters(self, active_only: bool) -> int:
        num_experts = self.routing.experts_per_token if active_only else self.num_experts
        routed = (self.num_experts + 3 * num_experts * self.intermediate_size) * self.hidden_size
        return routed + (self.shared.num_parameters(active_only) if self.shared else 0)


class _UnroundedMatmul(torch.autograd.Function):
    """x @ weight.T + bias in fp32. A master weight is rounded, as in a linear layer."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kernels: Kernels
    ) -> Tensor:
        ctx.kernels = kernels
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return kernels.unrounded_matmul(x, weight, None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        _, needs_d_weight, needs_d_bias, _ = ctx.needs_input_grad
        d_bias = ctx.kernels.column_sums(d_out) if needs_d_bias else None
        d_out = d_out.to(x.dtype)
        d_weight = None
        if needs_d_weight:
            d_weight = ctx.kernels.gradient_matmul(d_out.T, x, torch.float32)
        return ctx.kernels.gradient_matmul(d_out, weight, x.dtype), d_weight, d_bias, None


class MixtureOfExperts(Block):
    """A router, which every rank has whole, and experts that are sharded over EP.

    A shared expert is a dense MLP, which is sharded over TP.
    """

    score_bias: Tensor | None  # [all experts], always fp32

    def __init__(self, spec: MoESpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        tp = ranks.tp
        if not spec.fused_routing:
            route = partial(route_torch, compute_dtype=kernels.compute_dtype)
            kernels = replace(kernels, route=route, combine_backward=combine_backward_torch)
        self.spec = spec
        self.kernels = kernels
        self.tp = tp
        self.ep = ranks.ep
        self.ranks = ranks
        self.num_local_experts = spec.num_experts // ranks.ep.size
        # The router is not quantised, and the routed experts get permuted tokens.
        self.takes_fp8_input = spec.shared is not None
        router_shard = ShardSpec.replicated(spec.num_experts, tp)
        self.router = Linear(spec.hidden_size, [router_shard], spec.router_bias, kernels, tp)
        has_score_bias = spec.routing.scoring == "sigmoid"
        self.register_buffer(
            "score_bias", torch.empty(spec.num_experts) if has_score_bias else None
        )
        self.experts = Experts(spec, kernels, ranks)
        self.shared = MLP(spec.shared, kernels, ranks) if spec.shared else None
        self.shared_gate = None
        if spec.shared_gate_name:
            gate_shard = ShardSpec.replicated(1, tp)
            self.shared_gate = Linear(spec.hidden_size, [gate_shard], False, kernels, tp)

    def forward(self, x: Tensor, fp8_x: Quantized | None, context: ForwardContext) -> Tensor:
        """Return the block's output for x [T, D].

        All TP ranks have the same x, and route all of it. Each mixes the experts' outputs for a
        share of its tokens, and then they all-gather.
        """
        out = self.run_experts(x, *self._route(x), context)
        if self.shared is None:
            return out
        shared_out = self.shared(x, fp8_x, context)
        if self.shared_gate is not None:
            gate = broadcast(self.shared_gate(x), shared_out.shape)
            shared_out = self.kernels.swiglu(torch.cat([gate, shared_out], 1), None, SIGMOID)
        return out + shared_out

    def run_experts(
        self, x: Tensor, weights: Tensor, expert_ids: Tensor, context: ForwardContext
    ) -> Tensor:
        """Mix the outputs of each token's experts [T, k] for x [T, D], with those weights."""
        tp = self.tp
        num_tokens = len(x)
        microbatches = None
        if self.ranks.world.size > 1 and torch.is_grad_enabled():
            microbatches = expert_ids.new_full((num_tokens,), self.ranks.dp.rank)
        if tp.size > 1:
            padding = -num_tokens % tp.size  # the last ranks' shares end in zeros
            if padding:
                x, weights = (F.pad(rows, (0, 0, 0, padding)) for rows in (x, weights))
                expert_ids = torch.cat([expert_ids, expert_ids[-1:].expand(padding, -1)])
            weights = tp.own_rows(weights)
            if not self._skips_dispatch:
                x = tp.own_rows(x)
                expert_ids = tp.own_rows(expert_ids)
            if microbatches is not None:
                microbatches = tp.own_rows(F.pad(microbatches, (0, padding), value=NO_MICROBATCH))

        if self.ep.size == 1:
            outputs, token_rows = self.experts(x, expert_ids, microbatches)
        elif self._skips_dispatch:
            outputs, token_rows = self._run_local_experts(x, expert_ids, context.static_shapes)
        else:
            outputs, token_rows = self._dispatch(x, expert_ids, microbatches, context.static_shapes)
        # A token's outputs are summed on its own rank, in routing order, so EP changes no bit.
        combined = Combine.apply(outputs, token_rows, weights, self.kernels)
        return combined if tp.size == 1 else tp.all_gather(combined).flatten(0, 1)[:num_tokens]

    def locations(self) -> Iterator[Location]:
        spec = self.spec
        yield from self.router.locations(spec.router_name)
        if self.score_bias is not None:
            yield replicated(f"{spec.router_name}.{SCORE_BIAS_NAME}", self.score_bias, self.tp)
        yield from self.experts.locations()
        if self.shared is not None:
            yield from under(self.shared.spec.name, self.shared.locations())
        if self.shared_gate is not None and spec.shared_gate_name:
            yield from self.shared_gate.locations(spec.shared_gate_name)

    def projections(self) -> list[Linear]:
        return [] if self.shared is None else self.shared.projections()

    def activation_bytes_per_token(self) -> int:
        spec = self.spec
        # A token is copied for each of its experts, there and back. That is doubled here, as the
        # experts' loads are uneven.
        per_expert = 6 * spec.hidden_size + 6 * spec.intermediate_size
        num_bytes = 2 * spec.routing.experts_per_token * per_expert // self.tp.size
        if self.shared is not None:
            num_bytes += self.shared.activation_bytes_per_token()
        if self.shared_gate is not None:
            num_bytes += 4 * spec.hidden_size
        return num_bytes

    @property
    def _skips_dispatch(self) -> bool:
        """Whether this rank takes its experts' inputs from the tokens that it has anyway.

        With gradients it never does, as a token's gradient is added up on the rank that sent it.
        """
        return self.ep.size == self.tp.size and not torch.is_grad_enabled()

    def _route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return routing weights and expert ids [T, k], best first."""
        spec = self.spec
        kernels = self.kernels
        if spec.fp32_logits:
            logits = _UnroundedMatmul.apply(x, self.router.weight, self.router.bias, kernels)
            logits = self.router.with_adapters(logits, x)
        else:
            logits = self.router(x)
        return kernels.route(logits, spec.routing, self.score_bias)

    def _run_local_experts(
        self, x: Tensor, expert_ids: Tensor, static_shapes: bool
    ) -> tuple[Tensor, Tensor]:
        """Run this rank's experts on all ranks' tokens, and return what `_dispatch` would.

        Every rank knows the whole routing, so the one all-to-all is that of the outputs.
        """
        ep = self.ep
        num_local = self.num_local_experts
        k = expert_ids.shape[1]
        # By the rank whose token it is: the rank of each chosen expert.
        expert_ranks = (expert_ids // num_local).reshape(ep.size, -1)
        own_expert_ranks = expert_ranks[ep.rank]
        is_local = expert_ranks == ep.rank
        local_ids = expert_ids.flatten() % num_local
        if static_shapes:
            # Each choice has a row. Those of other ranks' experts are padding, and are never read.
            capacity = len(own_expert_ranks)
            send_counts = [capacity] * ep.size
            recv_counts = send_counts
            token_rows = own_expert_ranks * capacity + torch.arange(capacity, device=x.device)
            local_ids = local_ids.where(is_local.flatten(), num_local)
            outputs, output_rows = self.experts(x, local_ids.view_as(expert_ids))
        else:
            token_rows, _, rank_ends = self.kernels.sort(own_expert_ranks, ep.size)
            send_counts = is_local.sum(1).tolist()
            recv_counts = rank_ends.diff(prepend=rank_ends.new_zeros(1)).tolist()
            choices = is_local.flatten().nonzero()[:, 0]
            outputs, output_rows = self.experts(x[choices // k], local_ids[choices, None])
        in_send_order = outputs.index_select(0, output_rows.flatten())
        return ep.all_to_all(in_send_order, send_counts, recv_counts), token_rows.view(-1, k)

    def _dispatch(
        self, x: Tensor, expert_ids: Tensor, microbatches: Tensor | None, static_shapes: bool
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
        labels = send_ids[:, None]
        if microbatches is not None:
            labels = torch.stack([send_ids, microbatches[source_tokens]], dim=1)
        labels = ep.all_to_all(labels, send_counts, recv_counts)
        send_x = Permute.apply(x, source_tokens, token_rows, self.kernels)
        outputs, output_rows = self.experts(
            ep.all_to_all(send_x, send_counts, recv_counts),
            labels[:, :1].contiguous(),
            None if microbatches is None else labels[:, 1],
        )
        in_recv_order = outputs.index_select(0, output_rows[:, 0])
        return ep.all_to_all(in_recv_order, recv_counts, send_counts), token_rows
