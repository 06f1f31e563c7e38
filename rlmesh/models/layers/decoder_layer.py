"""A decoder layer: a token mixer and an MLP, each with its norms, around a residual stream."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rlmesh.kernels.quantize import Quantized
from rlmesh.kernels.registry import Kernels
from rlmesh.models.layers.block import Block, BlockSpec, ForwardContext
from rlmesh.models.layers.locations import Location, under
from rlmesh.models.layers.norm import NormSpec, RMSNorm
from rlmesh.parallel.sharding import Ranks


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """A block may have a norm on its input, and a post-norm on its output, or both."""

    mixer_norm: NormSpec | None
    mixer: BlockSpec  # attention, or whatever else lets a token see its context
    mixer_post_norm: NormSpec | None = None
    mlp_norm: NormSpec | None
    mlp: BlockSpec
    mlp_post_norm: NormSpec | None = None

    @property
    def blocks(self) -> tuple[BlockSpec, ...]:
        return self.mixer, self.mlp

    @property
    def inputs(self) -> tuple[str, ...]:
        """The names of the further tensors that it takes, from earlier layers or the embeddings."""
        return ()

    def build(self, kernels: Kernels, ranks: Ranks) -> "DecoderLayer":
        return DecoderLayer(self, kernels, ranks)


class DecoderLayer(nn.Module):
    def __init__(self, spec: LayerSpec, kernels: Kernels, ranks: Ranks) -> None:
        super().__init__()
        self.spec = spec
        self.kernels = kernels

        def norm(norm_spec: NormSpec | None) -> RMSNorm | None:
            return None if norm_spec is None else RMSNorm(norm_spec, kernels, ranks.tp)

        self.mixer_norm = norm(spec.mixer_norm)
        self.mixer = spec.mixer.build(kernels, ranks)
        self.mixer_post_norm = norm(spec.mixer_post_norm)
        self.mlp_norm = norm(spec.mlp_norm)
        self.mlp = spec.mlp.build(kernels, ranks)
        self.mlp_post_norm = norm(spec.mlp_post_norm)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.mixer, self.mlp

    def forward(
        self,
        hidden: Tensor,
        residual: Tensor,
        inputs: dict[str, Tensor],
        context: ForwardContext,
        recompute: bool,
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Return the MLP's output and the residual stream, which the next norm adds together.

        `hidden` and `residual` [T, D] are that pair from the previous layer. With `recompute`, the
        backward pass recomputes the layer's activations instead of keeping them.

        The third result is what later layers may take as `inputs`. Such tensors do not go through
        the context, as FSDP and the recomputation must see them enter and leave a layer.
        """
        if not recompute:
            return self._forward(hidden, residual, inputs, context)
        return checkpoint(
            self._forward,
            hidden,
            residual,
            inputs,
            context,
            use_reentrant=False,
            preserve_rng_state=False,
            # Stopping early would leave the experts, which FSDP wraps on their own, in mid-call.
            early_stop=not any(block.expert_count() for block in self.spec.blocks),
        )

    def locations(self) -> Iterator[Location]:
        """Yield the layer's Hugging Face tensors, with names relative to its own."""
        sublayers = zip(self.spec.blocks, self._sublayers(), strict=False)
        for block_spec, (norm, block, post_norm) in sublayers:
            yield from norm.locations() if norm else ()
            yield from under(block_spec.name, block.locations())
            yield from post_norm.locations() if post_norm else ()

    def activation_bytes_per_token(self) -> int:
        """Return an upper estimate of what the Triton kernels save for the backward pass."""
        num_post_norms = sum(post_norm is not None for _, _, post_norm in self._sublayers())
        norms = (12 + 2 * num_post_norms) * self.spec.mixer.hidden_size
        return norms + sum(block.activation_bytes_per_token() for block in self.blocks)

    def _sublayers(self) -> list[tuple[RMSNorm | None, Block, RMSNorm | None]]:
        return [
            (self.mixer_norm, self.mixer, self.mixer_post_norm),
            (self.mlp_norm, self.mlp, self.mlp_post_norm),
        ]

    def _forward(
        self, hidden: Tensor, residual: Tensor, inputs: dict[str, Tensor], context: ForwardContext
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        for norm, block, post_norm in self._sublayers():
            x, fp8_x, residual = self._block_input(norm, block, hidden, residual)
            hidden = block(x, fp8_x, context)
            if post_norm is not None:
                hidden = post_norm.normalize(hidden)
        return hidden, residual, {}

    def _block_input(
        self, norm: RMSNorm | None, block: Block, hidden: Tensor, residual: Tensor
    ) -> tuple[Tensor, Quantized | None, Tensor]:
        """Return a block's input, the same in FP8 or None, and the residual with `hidden` added."""
        if norm is None:
            residual = residual + hidden
            return residual.to(hidden.dtype), None, residual
        # In FP8 the norm also quantises its output, which saves the next matmul a kernel.
        fp8_x = None
        if block.takes_fp8_input:
            fp8_x = self.kernels.fp8_buffer(len(hidden), hidden.shape[1], hidden.device)
        x, residual = norm(hidden, residual, fp8_x)
        return x, fp8_x, residual
