"""The sizes, weights and state that the stages of a Gated DeltaNet layer share."""

from typing import NamedTuple

from torch import Tensor


class DeltaNetHeads(NamedTuple):
    """The heads of a layer, or those of them that are on one rank."""

    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int

    @property
    def values_per_key(self) -> int:
        return self.num_value_heads // self.num_key_heads

    @property
    def key_size(self) -> int:
        """The width of all keys together, which is also that of the queries."""
        return self.num_key_heads * self.key_dim

    @property
    def value_size(self) -> int:
        """The width of all values together, which is also that of the output and of its gate."""
        return self.num_value_heads * self.value_dim

    @property
    def conv_size(self) -> int:
        return 2 * self.key_size + self.value_size

    def kernel_sizes(self) -> dict[str, int]:
        """Return the arguments by which a Triton kernel knows these heads.

        A kernel derives every stride from them, and is not specialised on HK. So it is the same
        machine code, with the same order of sums, however many heads a rank has.
        """
        return {
            "HK": self.num_key_heads,
            "G": self.values_per_key,
            "K": self.key_dim,
            "V": self.value_dim,
        }


class DeltaNetWeights(NamedTuple):
    """A layer's weights besides its projections, in the dtype of its activations."""

    conv: Tensor  # [C, W], the oldest token's tap first
    a_log: Tensor  # [HV]
    dt_bias: Tensor  # [HV]
    norm: Tensor  # [V]


class DeltaNetState(NamedTuple):
    """All that a layer remembers of a sequence, for each slot. Each tensor is contiguous."""

    window: Tensor  # [slots, W - 1, C]: the convolution's last inputs
    matrix: Tensor  # [slots, HV, K, V], fp32; a set of kernels orders a head's elements as it likes
    pending: Tensor  # fp32: the last few tokens' updates, if `matrix` does not have them yet
