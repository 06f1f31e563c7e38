"""One AdamW step on one tensor, in place, without weight decay."""

import math

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

_BETA1 = 0.9
_BETA2 = 0.999
_EPS = 1e-8


def adamw(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: int, lr: float
) -> None:
    """Take step number `step`, counting from 1, with torch's fused kernel for a GPU or a CPU."""
    steps_before = torch.full((), step - 1.0, device=weight.device)
    torch_adamw(
        [weight], [grad], [exp_avg], [exp_avg_sq], [], [steps_before], fused=True, amsgrad=False,
        beta1=_BETA1, beta2=_BETA2, lr=lr, weight_decay=0.0, eps=_EPS, maximize=False,
    )  # fmt: skip


def adamw_torch(
    weight: Tensor, grad: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, step: int, lr: float
) -> None:
    """Compute `adamw` in operations that round once each, to get the same bits on any processor."""
    exp_avg.mul_(_BETA1).add_(grad * (1 - _BETA1))
    exp_avg_sq.mul_(_BETA2).add_(grad * grad * (1 - _BETA2))
    denominator = exp_avg_sq.double().sqrt().float() * (1 / math.sqrt(1 - _BETA2**step)) + _EPS
    weight.sub_(exp_avg / denominator * (lr / (1 - _BETA1**step)))
