"""A buffer of bf16 weights as its changes since the last version. A step moves few of them."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MAX_GAP = 255  # every so many positions are listed whatever happened, so a gap fits one byte


def encode(new: Tensor, old: Tensor) -> Tensor:
    """The changed values and then the gaps between them, as uint8; or `new`, if that is smaller."""
    changed = new.view(torch.int16) != old.view(torch.int16)
    changed[::_MAX_GAP] = True
    if 3 * int(changed.count_nonzero()) >= new.nbytes:
        return new
    positions = changed.nonzero()[:, 0]
    gaps = positions.diff(prepend=positions[:1]).to(torch.uint8)
    return torch.cat([new[positions].view(torch.uint8), gaps])


def apply_(old: Tensor, changes: Tensor) -> None:
    count = len(changes) // 3
    old[changes[2 * count :].cumsum(0)] = changes[: 2 * count].view(old.dtype)


def checksum(buffer: Tensor) -> int:
    """64-bit words times odd numbers that grow with their position, added modulo 2^64."""
    words = F.pad(buffer.view(torch.int16), (0, -len(buffer) % 4)).view(torch.int64)
    # Without this, a sign could cancel another: only its own product's top bit would hold it.
    words = words ^ (words >> 29) & (1 << 35) - 1
    return int(words.mul_(torch.arange(1, 2 * len(words), 2, device=words.device)).sum())
