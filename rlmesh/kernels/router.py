"""An MoE router: each token's logits over E experts, and its choice of k of them."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from rlmesh.kernels.ordered import ordered_sum
from rlmesh.kernels.sizes import next_power_of_2

_TINY = tl.constexpr(1e-20)  # keeps a sum of sigmoids from being 0
_PORTABLE_PRODUCTS = 1 << 20  # so many at a time stay in a CPU's cache


@dataclass(frozen=True, kw_only=True)
class Routing:
    """How logits become a choice of experts and their weights.

    With "sigmoid" scoring, the experts are ranked by their score plus a bias, and weighted by the
    score alone. They are taken from the `groups_per_token` groups whose two best rank highest.
    """

    experts_per_token: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True  # the chosen experts' weights add up to 1, before `scale`
    scale: float = 1.0
    num_groups: int = 1
    groups_per_token: int = 1


@triton.jit
def _best(values, is_candidate, indices):
    """Return the index of the largest candidate. A tie goes to the lower index."""
    largest = tl.max(tl.where(is_candidate, values, float("-inf")))
    return tl.min(tl.where(is_candidate & (values == largest), indices, 1 << 30))


@triton.jit
def _in_best_groups(ranking, is_expert, experts, NUM_GROUPS: tl.constexpr, COUNT: tl.constexpr):
    """Tell for each row of `ranking` [groups, experts of a group] whether it is a chosen group."""
    ranking = tl.where(is_expert, ranking, float("-inf"))
    first = tl.max(ranking, 1)
    first_expert = tl.min(tl.where(ranking == first[:, None], experts, 1 << 30), 1)
    second = tl.max(tl.where(experts == first_expert[:, None], float("-inf"), ranking), 1)
    groups = tl.arange(0, ranking.shape[0])
    is_left = groups < NUM_GROUPS
    for _ in tl.static_range(COUNT):
        is_left &= groups != _best(first + second, is_left, groups)
    return ~is_left


@triton.jit
def _route_kernel(
    logits_ptr, bias_ptr, weights_ptr, expert_ids_ptr,
    TOP_K: tl.constexpr, SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, SCALE: tl.constexpr,
    NUM_GROUPS: tl.constexpr, GROUP_SIZE: tl.constexpr, GROUPS_PER_TOKEN: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr, BLOCK_SIZE: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, BLOCK_GROUPS)[:, None]
    members = tl.arange(0, BLOCK_SIZE)[None, :]
    experts = groups * GROUP_SIZE + members
    is_left = (groups < NUM_GROUPS) & (members < GROUP_SIZE)
    logits_ptr += token * NUM_GROUPS * GROUP_SIZE
    logits = tl.load(logits_ptr + experts, is_left, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = tl.sigmoid(logits)
        ranking = scores + tl.load(bias_ptr + experts, is_left, 0.0)
    else:
        scores = tl.exp(logits - tl.max(logits))
        ranking = logits
    # A NaN ranks first, as in torch. Even a padding token thus gets k distinct experts.
    ranking = tl.where(ranking == ranking, ranking, float("inf"))
    if GROUPS_PER_TOKEN < NUM_GROUPS:
        is_left &= _in_best_groups(ranking, is_left, experts, NUM_GROUPS, GROUPS_PER_TOKEN)[:, None]

    slots = tl.arange(0, BLOCK_K)
    expert_ids = tl.zeros((BLOCK_K,), tl.int32)
    weights = tl.zeros((BLOCK_K,), tl.float32)
    total = 0.0
    for slot in tl.static_range(TOP_K):
        expert = _best(ranking, is_left, experts)
        is_chosen = is_left & (experts == expert)
        score = tl.sum(tl.where(is_chosen, scores, 0.0))
        is_left &= ~is_chosen
        expert_ids = tl.where(slots == slot, expert, expert_ids)
        weights = tl.where(slots == slot, score, weights)
        total += score
    if NORMALIZE:
        weights /= total + _TINY
    elif not SIGMOID:
        weights /= tl.sum(scores)
    tl.store(weights_ptr + token * TOP_K + slots, weights * SCALE, slots < TOP_K)
    tl.store(expert_ids_ptr + token * TOP_K + slots, expert_ids, slots < TOP_K)


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, bias: Tensor | None, routing: Routing
    ) -> tuple[Tensor, Tensor]:
        T, E = logits.shape
        k = routing.experts_per_token
        group_size = E // routing.num_groups
        weights = logits.new_empty(T, k, dtype=torch.float32)
        expert_ids = logits.new_empty(T, k, dtype=torch.int64)
        _route_kernel[(T,)](
            logits, bias, weights, expert_ids,
            k, routing.scoring == "sigmoid", routing.normalize, float(routing.scale),
            routing.num_groups, group_size, routing.groups_per_token,
            *map(next_power_of_2, (routing.num_groups, group_size, k)), num_warps=1,
        )  # fmt: skip
        ctx.routing = routing
        ctx.save_for_backward(logits, expert_ids)
        return weights, expert_ids

    @staticmethod
    def backward(ctx: Any, d_weights: Tensor, _: Tensor) -> tuple[Tensor, None, None]:
        logits, expert_ids = ctx.saved_tensors
        routing = ctx.routing
        is_sigmoid = routing.scoring == "sigmoid"
        wide = logits.float()
        chosen = wide.gather(1, expert_ids)
        # A weight is a score over a total. This is the gradient of the scores' logarithms.
        log_scores = F.logsigmoid(chosen) if is_sigmoid else chosen
        if routing.normalize:
            shares = log_scores.softmax(1)
        else:
            shares = log_scores.exp() if is_sigmoid else wide.softmax(1).gather(1, expert_ids)
        d_chosen = d_weights * shares * routing.scale
        d_log_total = -d_chosen.sum(1, keepdim=True)
        if routing.normalize:
            d_chosen += shares * d_log_total
        if is_sigmoid:
            d_chosen *= torch.sigmoid(-chosen)
        d_logits = torch.zeros_like(wide).scatter_(1, expert_ids, d_chosen)
        if not (routing.normalize or is_sigmoid):
            d_logits += wide.softmax(1) * d_log_total
        return d_logits.to(logits.dtype), None, None


def route(logits: Tensor, routing: Routing, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Return fp32 weights and expert ids [T, k] for logits [T, E], best first.

    A tie goes to the lower id. `bias` [E] is fp32, is for sigmoid scoring, and gets no gradient.
    """
    return _Route.apply(logits.contiguous(), bias, routing)


def route_torch(
    logits: Tensor, routing: Routing, bias: Tensor | None = None, *, compute_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Compute `route` in torch."""
    k = routing.experts_per_token
    if routing.scoring == "softmax":
        logits = logits + 0.0  # this turns -0.0 into 0.0, so that the two tie in a sort
        logits, expert_ids = logits.sort(dim=1, descending=True, stable=True)
        if routing.normalize:
            logits = logits[:, :k]
        logits = logits.to(compute_dtype)
        exps = torch.exp(logits - logits[:, :1].detach())
        weights = exps[:, :k] / ordered_sum(exps)
    else:
        # On a CPU, the rounding of sigmoid depends on an element's index, and exp's does not.
        scores = 1 / (1 + torch.exp((-logits.to(compute_dtype)).clamp(max=80)))
        assert bias is not None
        expert_ids = _rank_in_groups(scores.detach() + bias, routing)
        weights = scores.gather(1, expert_ids[:, :k])
        if routing.normalize:
            weights = weights / (ordered_sum(weights) + _TINY.value)
    if routing.scale != 1:
        weights = weights * routing.scale
    return weights, expert_ids[:, :k]


def _rank_in_groups(ranking: Tensor, routing: Routing) -> Tensor:
    """Return each token's expert ids [T, E], best first, with those of unchosen groups last."""
    if routing.groups_per_token < routing.num_groups:
        groups = ranking.unflatten(1, (routing.num_groups, -1))
        group_ranking = groups.topk(2).values.sum(2)
        order = group_ranking.argsort(dim=1, descending=True, stable=True)
        is_dropped = order.argsort(1) >= routing.groups_per_token
        ranking = groups.masked_fill(is_dropped[..., None], -torch.inf).flatten(1)
    return ranking.argsort(dim=1, descending=True, stable=True)


def unrounded_matmul_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, compute_dtype: torch.dtype
) -> Tensor:
    """Compute `matmul.unrounded_matmul` with elementwise operations, whose order is fixed."""
    weight = weight.to(compute_dtype)
    chunks = x.to(compute_dtype).split(max(_PORTABLE_PRODUCTS // weight.numel(), 1))
    out = torch.cat([ordered_sum(chunk[:, None] * weight)[..., 0] for chunk in chunks])
    return out if bias is None else out + bias
