"""Delta compression of a buffer of bf16 weights, of which one optimizer step changes few."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_GAP = 255  # every 255th position is listed even if unchanged, so that a gap fits in one byte
_BYTES_PER_CHANGE = 3  # a bf16 value and a gap
_CPU_BLOCK = 1 << 17  # values whose checksum is computed within the processor's cache


def encode(new: Tensor, old: Tensor) -> Tensor:
    """Return the delta from `old` to `new` as uint8, or `new` itself if that is no larger.

    A delta holds the changed values, and then the gaps between their positions.
    """
    changed = new.view(torch.int16) != old.view(torch.int16)
    changed[::_MAX_GAP] = True
    if _BYTES_PER_CHANGE * int(changed.count_nonzero()) >= new.nbytes:
        return new
    positions = changed.nonzero()[:, 0]
    gaps = positions.diff(prepend=positions[:1]).to(torch.uint8)
    return torch.cat([new[positions].view(torch.uint8), gaps])


def apply_(old: Tensor, delta: Tensor) -> None:
    """Apply a delta that `encode` made to `old`, in place."""
    num_changes = len(delta) // _BYTES_PER_CHANGE
    values = delta[: 2 * num_changes].view(old.dtype)
    gaps = delta[2 * num_changes :]
    old[gaps.cumsum(0)] = values


def checksum(buffer: Tensor) -> int:
    """Return the sum, modulo 2^64, of the buffer's 64-bit words times 1, 3, 5 and so on."""
    step = _CPU_BLOCK if buffer.is_cpu else len(buffer) + -len(buffer) % 4
    odd_numbers = torch.arange(1, step // 2, 2, device=buffer.device)
    total = torch.zeros((), dtype=torch.int64, device=buffer.device)
    for block in buffer.view(torch.int16).split(step):
        words = F.pad(block, (0, -len(block) % 4)).view(torch.int64)
        # Mix each word's high bits into its low ones. Otherwise a flipped top bit, which is a sign,
        # would change only the top bit of its product, and two of them would cancel.
        mixed = (words >> 29).bitwise_and_((1 << 35) - 1).bitwise_xor_(words)
        total += mixed.mul_(odd_numbers[: len(words)]).sum()
        odd_numbers += step // 2
    return int(total)
