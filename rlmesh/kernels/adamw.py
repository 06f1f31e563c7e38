"""One AdamW step on one tensor, in place, without weight decay."""

import math

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

_BETA1, _BETA2, _EPS = 0.9, 0.999, 1e-8


def adamw(weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, lr: float) -> None:
    """torch's fused kernel, on a GPU or a CPU."""
    steps_before = torch.full((), step - 1.0, device=weight.device)
    torch_adamw(
        [weight], [grad], [mean], [square], [], [steps_before], fused=True, amsgrad=False,
        beta1=_BETA1, beta2=_BETA2, lr=lr, weight_decay=0.0, eps=_EPS, maximize=False,
    )  # fmt: skip


def adamw_torch(
    weight: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, lr: float
) -> None:
    """In operations that round once each, and so give the same bits on every processor."""
    mean.mul_(_BETA1).add_(grad * (1 - _BETA1))
    square.mul_(_BETA2).add_(grad * grad * (1 - _BETA2))
    spread = square.double().sqrt().float() * (1 / math.sqrt(1 - _BETA2**step)) + _EPS
    weight.sub_(mean / spread * (lr / (1 - _BETA1**step)))
