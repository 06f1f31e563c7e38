"""What a check of an operation's batch invariance is written with."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rlmesh.kernels.registry import Kernels

NUM_TOKENS = 300
# Each of these is run as a batch of its own, and compared with its rows of the whole batch.
SUB_BATCHES = (slice(0, 1), slice(5, 22), slice(NUM_TOKENS - 1, NUM_TOKENS), slice(37, 237))


class Trial:
    """The kernels that are tried, and seeded inputs on the device that they are tried on."""

    def __init__(self, kernels: Kernels, device: torch.device) -> None:
        self.kernels = kernels
        self.device = device
        # The portable kernels take fp32 too, and then no rounding to bf16 hides a difference.
        self.dtype = kernels.dtype if kernels.fused else torch.float32
        self._rng = torch.Generator().manual_seed(0)

    def randn(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._rng).to(self.device, dtype or self.dtype)


KernelCheck = Callable[[Trial], bool]  # tells whether one operation is batch-invariant


def rows_agree(operation: Callable[..., Sequence[Tensor]], *inputs: Tensor) -> bool:
    """Tell whether each sub-batch of the inputs gets the outputs that it has in the whole batch."""
    batch_outputs = operation(*inputs)
    for rows in SUB_BATCHES:
        outputs = operation(*(x[rows].clone() for x in inputs))
        for output, batch_output in zip(outputs, batch_outputs, strict=True):
            if not torch.equal(output, batch_output[rows]):
                return False
    return True
