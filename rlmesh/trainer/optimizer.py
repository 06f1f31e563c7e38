"""From each rank's gradients to a step of its own masters."""

import torch
from torch import Tensor

from rlmesh.models.decoder import Decoder
from rlmesh.models.state_dict import deduplicated, sharded_gradients, sharded_state_dict
from rlmesh.parallel.sharded_tensor import ShardedTensor, local_rows


class Optimizer:
    """AdamW. With `offload`, its moments wait on the host, and visit the device one at a time."""

    def __init__(self, decoder: Decoder, offload: bool) -> None:
        self.decoder, self.num_steps = decoder, 0
        home = torch.device("cpu") if offload else decoder.device
        self.moments = [
            torch.zeros(2, *local_rows(parameter)[0].shape, device=home)
            for parameter in decoder.parameters()
            if parameter.requires_grad
        ]

    def finish_gradient(self, max_norm: float) -> float:
        """Add up what copies of a weight each hold a part of, clip, and return the norm before."""
        decoder, ranks = self.decoder, self.decoder.ranks
        gradients = sharded_gradients(decoder)
        for group in dict.fromkeys([ranks.tp, ranks.kv_copies]):
            if group.size > 1 and (
                parts := [p.tensor for p in gradients.values() if p.copies == group]
            ):
                sums = group.all_reduce_sum_(torch.cat([part.flatten() for part in parts]))
                for part, total in zip(parts, sums.split([p.numel() for p in parts]), strict=True):
                    part.copy_(total.view_as(part))
        once = [
            piece.tensor.to(decoder.kernels.compute_dtype)
            for piece in deduplicated(gradients).values()
        ]
        squares = ranks.world.all_gather_object(float(torch.nn.utils.get_total_norm(once)) ** 2)
        norm = torch.tensor(sum(squares) ** 0.5, dtype=torch.float32).item()
        if norm > max_norm:
            for _, gradient in self._tensors():
                gradient *= max_norm / norm
        return norm

    def step(self, lr: float) -> None:
        self.num_steps += 1
        for (weight, gradient), kept in zip(self._tensors(), self.moments, strict=True):
            if weight.numel():
                moments = kept.to(weight.device)
                self.decoder.kernels.adamw(
                    weight, gradient, moments[0], moments[1], self.num_steps, lr
                )
                kept.copy_(moments)

    def sharded_moments(self, order: int) -> dict[str, ShardedTensor]:
        """The first or the second moments, under their weights' names."""
        trained = (p for p in self.decoder.parameters() if p.requires_grad)
        kept = {id(p): both[order - 1] for p, both in zip(trained, self.moments, strict=True)}
        return sharded_state_dict(self.decoder, lambda parameter: kept.get(id(parameter)))

    def _tensors(self) -> list[tuple[Tensor, Tensor]]:
        trained = (p for p in self.decoder.parameters() if p.requires_grad)
        return [(local_rows(p)[0], local_rows(p.grad)[0]) for p in trained]
