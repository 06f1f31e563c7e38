"""A decoder layer: a token mixer and an MLP, each with its norm, around a residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlmesh.kernels.registry import Kernels
from rlmesh.models.layers.block import Block, BlockSpec, ForwardContext
from rlmesh.models.layers.locations import Location, under
from rlmesh.models.layers.norm import NormSpec, RMSNorm
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    mixer_norm: NormSpec
    mixer: BlockSpec  # attention, or whatever else lets a token see its context
    mlp_norm: NormSpec
    mlp: BlockSpec

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return self.mixer, self.mlp

    def build(self, kernels: Kernels, ranks: Ranks) -> "DecoderLayer":
        return DecoderLayer(self, kernels, ranks)


class DecoderLayer(nn.Module):
    def __init__(self, spec: LayerSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels
        self.mixer_norm = RMSNorm(spec.mixer_norm, kernels, ranks.tp)
        self.mixer = spec.mixer.build(kernels, ranks)
        self.mlp_norm = RMSNorm(spec.mlp_norm, kernels, ranks.tp)
        self.mlp = spec.mlp.build(kernels, ranks)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.mixer, self.mlp

    def forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext, recompute: bool
    ) -> tuple[Tensor, Tensor]:
        """Return the MLP's output and the residual stream, which the next norm adds together.

        `hidden` and `residual` [T, D] are that pair from the previous layer. With `recompute`, the
        backward pass recomputes the layer's activations instead of keeping them.
        """
        if not recompute:
            return self._forward(hidden, residual, context)
        return checkpoint(
            self._forward,
            hidden,
            residual,
            context,
            use_reentrant=False,
            preserve_rng_state=False,
            # Stopping early would leave the experts, which FSDP wraps on their own, in mid-call.
            early_stop=not self.spec.mlp.expert_count(),
        )

    def locations(self) -> Iterator[Location]:
        """Yield the layer's Hugging Face tensors, with names relative to its own."""
        yield from self.mixer_norm.locations()
        yield from under(self.spec.mixer.name, self.mixer.locations())
        yield from self.mlp_norm.locations()
        yield from under(self.spec.mlp.name, self.mlp.locations())

    def activation_bytes_per_token(self) -> int:
        """Return an upper estimate of what the Triton kernels save for the backward pass."""
        norms = 12 * self.spec.mixer.hidden_size
        return norms + sum(block.activation_bytes_per_token() for block in self.blocks)

    def _forward(
        self, hidden: Tensor, residual: Tensor, context: ForwardContext
    ) -> tuple[Tensor, Tensor]:
        for norm, block in ((self.mixer_norm, self.mixer), (self.mlp_norm, self.mlp)):
            # In FP8 the norm also quantises its output, which saves the next matmul a kernel.
            fp8_x = None
            if block.takes_fp8_input:
                fp8_x = self.kernels.fp8_buffer(len(hidden), hidden.shape[1], hidden.device)
            x, residual = norm(hidden, residual, fp8_x)
            hidden = block(x, fp8_x, context)
        return hidden, residual
