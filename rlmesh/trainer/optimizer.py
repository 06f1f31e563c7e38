"""Gradient clipping and AdamW on one rank's shard of the master weights."""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn

from rlmesh.config.schema import TrainerConfig
from rlmesh.kernels.adamw import AdamWStep, AdamWTensors
from rlmesh.models.decoder import Decoder
from rlmesh.models.state_dict import sharded_state_dict
from rlmesh.parallel.sharded_tensor import ShardedTensor, local_rows
from rlmesh.trainer.gradient_norm import GradientNorm
from rlmesh.trainer.offload import step_offloaded, zeros_on_host

# The names by which transformers' Trainer knows biases and norms.
_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)", re.IGNORECASE)


class Optimizer:
    """AdamW. Offloaded moments stay on the host, and visit the device for each step."""

    def __init__(self, decoder: Decoder, config: TrainerConfig) -> None:
        self.decoder = decoder
        self.config = config
        self.kernels = decoder.kernels
        self._norm = GradientNorm(decoder, self._trainable_parameters())
        self.num_steps = 0
        self.is_offloaded = config.offload_optimizer and decoder.device.type != "cpu"
        # exp_avg and exp_avg_sq, stacked, for each trainable parameter
        shapes = [(2, *local_rows(p)[0].shape) for p in self._trainable_parameters()]
        if self.is_offloaded:
            self.moments = zeros_on_host(shapes)
        else:
            self.moments = [torch.zeros(shape, device=decoder.device) for shape in shapes]
        spared = _biases_and_norms(decoder)
        self.decays = [parameter not in spared for parameter in self._trainable_parameters()]

    def clip_gradient(self, max_norm: float) -> float:
        """Clip the gradient, and return its norm before that. All ranks call this together."""
        gradients = [gradient for _, gradient in self._weights_and_gradients()]
        norm = self._norm.of(gradients)
        if norm > max_norm:
            torch._foreach_mul_(gradients, max_norm / norm)
        return norm

    def step(self, lr: float) -> None:
        """Take one AdamW step along the stored gradients."""
        self.num_steps += 1
        config = self.config
        by_weight_decay = defaultdict(list)
        for (weight, gradient), moments, decays in zip(
            self._weights_and_gradients(), self.moments, self.decays, strict=True
        ):
            if weight.numel():  # FSDP may leave a rank no rows of a small weight
                tensors = AdamWTensors(weight, gradient, *moments)
                by_weight_decay[config.weight_decay if decays else 0.0].append(tensors)
        for weight_decay, group in by_weight_decay.items():
            step = AdamWStep(self.num_steps, lr, config.betas, config.eps, weight_decay)
            if self.is_offloaded:
                step_offloaded(self.kernels, group, step)
            else:
                self.kernels.adamw(group, step)

    def sharded_moments(self, order: int) -> dict[str, ShardedTensor]:
        """Return views of Adam's first or second moments, under their weights' names."""
        pairs = zip(self._trainable_parameters(), self.moments, strict=True)
        by_parameter = {id(parameter): moments[order - 1] for parameter, moments in pairs}
        return sharded_state_dict(self.decoder, lambda parameter: by_parameter.get(id(parameter)))

    def _trainable_parameters(self) -> list[nn.Parameter]:
        return [parameter for parameter in self.decoder.parameters() if parameter.requires_grad]

    def _weights_and_gradients(self) -> list[tuple[Tensor, Tensor]]:
        return [(local_rows(p)[0], local_rows(p.grad)[0]) for p in self._trainable_parameters()]


def _biases_and_norms(decoder: Decoder) -> set[Tensor]:
    """Return the parameters that weight decay spares."""
    layer_norms = decoder.vision.layer_norm_names() if decoder.vision else set()
    return {
        location.parameter
        for location in decoder.locations()
        if _BIAS_OR_NORM.search(location.name) or location.name.rpartition(".")[0] in layer_norms
    }
