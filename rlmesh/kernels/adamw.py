"""One AdamW step on many tensors, in place."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

_CPU_VECTOR = 16  # elements


class AdamWStep(NamedTuple):
    """The hyperparameters of one step, as `torch.optim.AdamW` means them."""

    number: int  # counting from 1
    lr: float
    betas: tuple[float, float]
    eps: float
    weight_decay: float


class AdamWTensors(NamedTuple):
    """A weight, or a part of one, with its gradient and its moments."""

    weight: Tensor
    grad: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


def adamw(tensors: Sequence[AdamWTensors], step: AdamWStep) -> None:
    """Take the step with torch's fused kernel for a GPU or a CPU."""
    beta1, beta2 = step.betas
    # A CPU's kernel rounds differently after a tensor's last whole vector, so it is given none.
    padded = [_in_whole_vectors(own) for own in tensors]
    weights, grads, exp_avgs, exp_avg_sqs = map(list, zip(*padded, strict=True))
    steps_before = list(torch.full((len(tensors),), step.number - 1.0, device=weights[0].device))
    torch_adamw(
        weights, grads, exp_avgs, exp_avg_sqs, [], steps_before, fused=True, amsgrad=False,
        beta1=beta1, beta2=beta2, lr=step.lr, weight_decay=step.weight_decay, eps=step.eps,
        maximize=False,
    )  # fmt: skip
    for own, stepped in zip(tensors, padded, strict=True):
        for tensor, values in zip(own, stepped, strict=True) if stepped is not own else ():
            tensor.copy_(values[: tensor.numel()].view_as(tensor))


def _in_whole_vectors(tensors: AdamWTensors) -> AdamWTensors:
    padding = -tensors.weight.numel() % _CPU_VECTOR if tensors.weight.is_cpu else 0
    if not padding:
        return tensors
    return AdamWTensors(*(F.pad(tensor.flatten(), (0, padding)) for tensor in tensors))


def adamw_torch(tensors: Sequence[AdamWTensors], step: AdamWStep) -> None:
    """Compute `adamw` in operations that round once each, to get the same bits on any processor."""
    beta1, beta2 = step.betas
    bias_correction = 1 / math.sqrt(1 - beta2**step.number)
    for weight, grad, exp_avg, exp_avg_sq in tensors:
        if step.weight_decay:
            weight.mul_(1 - step.lr * step.weight_decay)
        exp_avg.mul_(beta1).add_(grad * (1 - beta1))
        exp_avg_sq.mul_(beta2).add_(grad * grad * (1 - beta2))
        denominator = exp_avg_sq.double().sqrt().float() * bias_correction + step.eps
        weight.sub_(exp_avg / denominator * (step.lr / (1 - beta1**step.number)))
