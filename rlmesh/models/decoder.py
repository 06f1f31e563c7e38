"""The decoder that the generator, the trainer and the reference all run, on any sharding."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch import Tensor, nn

from rlmesh.kernels.metadata import AttentionMetadata
from rlmesh.kernels.ordered import gather_rows
from rlmesh.kernels.registry import Kernels
from rlmesh.kernels.rope import Rotation
from rlmesh.kernels.state_metadata import StateMetadata
from rlmesh.kernels.state_tree import StateTree
from rlmesh.models.layers.block import (
    AttentionKind,
    Block,
    ForwardContext,
    RopeSpec,
    StateCache,
    TokenCache,
    scaled,
)
from rlmesh.models.layers.decoder_layer import DecoderLayer
from rlmesh.models.layers.embeddings import LayerEmbeddings, embed, table_shard
from rlmesh.models.layers.experts import Experts
from rlmesh.models.layers.linear import Linear, QuantizableModule
from rlmesh.models.layers.locations import Location, replicated, under
from rlmesh.models.layers.norm import RMSNorm
from rlmesh.models.lora import AdapterSite, by_module, default_ranks, find_sites
from rlmesh.models.spec import ModelSpec
from rlmesh.models.vision.encoder import VisionEncoder
from rlmesh.models.vision.inputs import ImageSlice
from rlmesh.parallel.activations import saved_in_shards
from rlmesh.parallel.sharding import Ranks

if TYPE_CHECKING:
    from rlmesh.parallel.fsdp import OrderedReduceScatter


@dataclass(frozen=True)
class ForwardBatch:
    """The T packed tokens of one forward pass. All ranks of a TP group are given the same batch."""

    input_ids: Tensor  # [T], int64
    positions: Tensor  # [T], int32
    attn_metadata: Mapping[AttentionKind, AttentionMetadata]  # for each of the decoder's kinds
    logits_indices: Tensor | None = None  # the tokens whose hidden state is wanted; None is all
    caches: Sequence[tuple[Tensor, ...]] | None = None  # each layer's, on the generator only
    # By window, [T], int64: each token's slot in the caches of the layers with that window.
    slot_mappings: Mapping[int, Tensor] | None = None
    # For recurrent layers: slots on the generator, and the tree of shared prefixes on the trainer.
    state_metadata: StateMetadata | StateTree | None = None
    static_shapes: bool = False  # no shape may depend on the tokens, as in a CUDA graph
    images: Sequence[ImageSlice] = ()
    mrope_positions: Tensor | None = None  # [T, 3], int64; None is `positions`


class Decoder(nn.Module):
    """One rank's shard of a causal language model.

    It is built on the meta device, which is enough to measure it. `allocate` gives it storage.
    """

    cos_sin_caches: dict[RopeSpec, Tensor]  # [2, positions, frequencies], always fp32
    mrope_axes: Tensor | None  # [frequencies]: which of a token's 3 positions each frequency uses

    def __init__(self, spec: ModelSpec, kernels: Kernels, ranks: Ranks = Ranks()) -> None:
        super().__init__()
        tp = ranks.tp
        self.spec = spec
        self.kernels = kernels
        self.ranks = ranks
        self._gradient_sums: Sequence[OrderedReduceScatter] = ()
        self.recompute = False  # activation checkpointing, layer by layer
        self.shard_activations = False  # over TP, those that `recompute` keeps
        self.vocab_shard = table_shard(spec.vocab_size, tp)
        vocab_rows = self.vocab_shard.size
        with torch.device("meta"):
            self.embed_tokens = nn.Parameter(torch.empty(vocab_rows, spec.hidden_size))
            self.layer_embeddings = None
            if spec.layer_embeddings is not None:
                self.layer_embeddings = LayerEmbeddings(spec.layer_embeddings, kernels, tp)
            self.layers = cast(
                Sequence[DecoderLayer],
                nn.ModuleList(layer.build(kernels, ranks) for layer in spec.layers),
            )
            self.norm = RMSNorm(spec.final_norm, kernels, tp)
            self.untied_lm_head = (
                None if spec.tied_head else nn.Parameter(torch.empty(vocab_rows, spec.hidden_size))
            )
            self.vision = VisionEncoder(spec, kernels) if spec.vision else None
            if spec.lora_rank:
                self._freeze()
                self._add_adapters()
        for module in self.fp8_modules():
            module.allocate_fp8(self.device)
        kinds = (block.attention_kind for block in self._blocks())
        self.attention_kinds = list(dict.fromkeys(kind for kind in kinds if kind is not None))

    @property
    def lm_head(self) -> Tensor:
        """This rank's rows of the LM head's weight."""
        return self.embed_tokens if self.untied_lm_head is None else self.untied_lm_head

    @property
    def device(self) -> torch.device:
        return self.embed_tokens.device

    def allocate(
        self, device: torch.device, max_positions: int, trainable: bool = False
    ) -> "Decoder":
        """Allocate the weights on `device`, filled with zeros, and return the decoder.

        Weights that are trained are fp32 masters, sharded with FSDP where the ranks call for it.
        """
        if not trainable:
            self._freeze()
            for module in self.fp8_modules():
                module.cast_weights_to_fp8()
        elif self.ranks.need_fsdp:
            from rlmesh.parallel.fsdp import apply_fsdp  # slow to import

            layers = list(self.layers)
            self._gradient_sums = apply_fsdp(
                self, layers, self.experts(), self.ranks, self.kernels.dtype, device
            )
        self.to_empty(device=device)
        for experts in self.experts():
            experts.masters = dict(experts.named_parameters())
        for tensor in (*self.parameters(), *self.buffers()):
            tensor.detach().zero_()
        for module in self.fp8_modules():
            module.allocate_fp8(device)
        ropes = {block.rope for block in self._blocks() if block.rope is not None}
        self.cos_sin_caches = {
            rope: _cos_sin_cache(rope, max_positions).to(device) for rope in ropes
        }
        vision = self.spec.vision
        self.mrope_axes = None
        if vision is not None and vision.mrope_axes:
            self.mrope_axes = torch.tensor(vision.mrope_axes, device=device)
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        for gradient_sum in self._gradient_sums if set_to_none else ():
            gradient_sum.total = None

    def locations(self) -> Iterator[Location]:
        """Yield the Hugging Face tensors."""
        spec = self.spec
        yield Location(spec.embedding_name, self.embed_tokens, 0, self.vocab_shard)
        if self.layer_embeddings is not None:
            yield from under(spec.prefix, self.layer_embeddings.locations())
        for index, layer in enumerate(self.layers):
            yield from under(f"{spec.prefix}.layers.{index}", layer.locations())
        yield from under(spec.prefix, self.norm.locations())
        if self.untied_lm_head is not None:
            yield Location(spec.lm_head_name, self.untied_lm_head, 0, self.vocab_shard)
        if self.vision is not None:
            for name, weight in self.vision.named_weights():
                yield replicated(name, weight, self.ranks.tp)

    def adapter_sites(self) -> list[AdapterSite]:
        """Return the matrices that can have a LoRA adapter, whether or not they have one."""
        return find_sites(self.spec, list(self.modules()), self.locations())

    def cache_specs(self) -> list[TokenCache | StateCache | None]:
        """Return what each layer keeps on the generator."""
        return [layer.mixer.cache for layer in self.layers]

    def experts(self) -> list[Experts]:
        """Return the modules that are sharded over EP, and not over TP."""
        return [module for module in self.modules() if isinstance(module, Experts)]

    def fp8_modules(self) -> list[QuantizableModule]:
        """Return the modules that multiply in FP8, if any. Routers and the LM head never do."""
        return [*self._projections(), *self.experts()] if self.spec.fp8 else []

    def matmul_shapes(self) -> set[tuple[int, int]]:
        """Return the shape [N, K] of every weight that this rank's text model multiplies by."""
        weights = [self.lm_head]
        for experts in self.experts():
            weights += [weight for weight in experts.parameters() if weight.dim() == 3]
        shapes = {(weight.shape[-2], weight.shape[-1]) for weight in weights}
        for linear in self._linears():
            shapes.update(linear.matmul_shapes())
        return shapes

    @contextmanager
    def fused_grad_accumulation(self) -> Iterator[None]:
        """Let linear layers and experts add their gradients straight into an fp32 `.grad`.

        This is Megatron's gradient accumulation fusion, which saves storing each gradient before
        adding it. Autograd then never sees those gradients, so a forward pass that is made in this
        context must be followed by `backward()`, and not by `torch.autograd.grad`.
        """
        modules = [*self._linears(), *self.experts()]
        for module in modules:
            module.fuse_grad_accumulation = True
        try:
            yield
        finally:
            for module in modules:
                module.fuse_grad_accumulation = False

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Return the final hidden states [rows, D] of the tokens in `batch.logits_indices`."""
        rotations = {rope: self._rotation(rope, batch) for rope in self.cos_sin_caches}
        attn_metadata = {
            kind: self.kernels.prepare_attention(metadata)
            for kind, metadata in batch.attn_metadata.items()
        }
        recompute = self.recompute and torch.is_grad_enabled()
        # A recomputed layer saves only its `hidden` and `residual`, which all TP ranks have whole.
        saving = saved_in_shards(self.ranks.tp) if recompute and self.shard_activations else None

        embeddings = embed(
            batch.input_ids, self.embed_tokens, self.vocab_shard, self.ranks.tp, self.kernels.dtype
        )
        residual = scaled(embeddings.float(), self.spec.embedding_scale)
        layer_inputs: dict[str, Tensor] = {}
        if self.layer_embeddings is not None:
            layer_inputs = self.layer_embeddings(batch.input_ids, residual)
        deepstack_features: list[Tensor] = []  # added to the image tokens after the first layers
        if self.vision is not None and not batch.static_shapes:
            residual, image_rows, deepstack_features = self.vision(residual, batch.images)
        hidden = torch.zeros_like(residual, dtype=self.kernels.dtype)
        for index, layer in enumerate(self.layers):
            context = ForwardContext(
                attn_metadata=attn_metadata,
                rotations=rotations,
                static_shapes=batch.static_shapes,
                state_metadata=batch.state_metadata,
                cache=None if batch.caches is None else batch.caches[index],
                slot_mapping=_slot_mapping(layer.mixer, batch),
            )
            inputs = {name: layer_inputs[name] for name in layer.spec.inputs}
            with saving or nullcontext():
                hidden, residual, outputs = layer(hidden, residual, inputs, context, recompute)
            layer_inputs |= outputs
            if index < len(deepstack_features):
                residual = residual.index_add(0, image_rows, deepstack_features[index])
        hidden, _ = self.norm(hidden, residual)

        if batch.logits_indices is not None:
            # All samples of a group read their prompt's last row.
            hidden = gather_rows(hidden.float(), batch.logits_indices).to(hidden.dtype)
        return scaled(hidden, self.spec.logit_scale)

    def logits(self, hidden: Tensor, lm_head: Tensor) -> Tensor:
        """Return this rank's logits [rows, V / tp], with -inf past the tokenizer's last id."""
        logits = self.kernels.matmul(hidden, lm_head, None)
        if self.spec.logit_cap is not None:
            self.kernels.softcap_(logits, self.spec.logit_cap)
        num_valid = max(self.spec.num_token_ids - self.vocab_shard.start, 0)
        logits[:, num_valid:] = -torch.inf
        return logits

    def _rotation(self, rope: RopeSpec, batch: ForwardBatch) -> Rotation:
        """Look up each token's cos and sin."""
        cos, sin = self.cos_sin_caches[rope]
        if batch.mrope_positions is None or self.mrope_axes is None:
            return Rotation(cos[batch.positions], sin[batch.positions])
        positions = batch.mrope_positions[:, self.mrope_axes]  # [T, frequencies]
        return Rotation(cos.gather(0, positions), sin.gather(0, positions))

    def _add_adapters(self) -> None:
        spec = self.spec
        sites = self.adapter_sites()
        ranks = dict(spec.lora_targets or default_ranks(sites, spec.lora_rank))
        for module, own_sites in by_module(sites).items():
            own_ranks = [ranks.get(site.name, 0) for site in own_sites]
            if any(own_ranks):
                module.add_adapters(own_ranks, spec.lora_scale)

    def _freeze(self) -> None:
        """Round the parameters to the kernels' dtype, and train none. Buffers stay as they are."""
        for parameter in self.parameters():
            parameter.requires_grad_(False)
            parameter.data = parameter.data.to(self.kernels.dtype)

    def _blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer.blocks]

    def _linears(self) -> list[Linear]:
        return [module for module in self.modules() if isinstance(module, Linear)]

    def _projections(self) -> list[Linear]:
        return [linear for block in self._blocks() for linear in block.projections()]


def _slot_mapping(mixer: Block, batch: ForwardBatch) -> Tensor | None:
    """Return the slots to which the mixer writes the batch's tokens, if it caches them."""
    if batch.slot_mappings is None or not isinstance(mixer.cache, TokenCache):
        return None
    return batch.slot_mappings[mixer.cache.window]


def _cos_sin_cache(rope: RopeSpec, max_positions: int) -> Tensor:
    """Return RoPE's cos and sin for every position: fp32 [2, max_positions, frequencies]."""
    # The angles are rounded to fp32, as they were when the model was trained.
    positions = np.arange(max_positions, dtype=np.float32)
    frequencies = np.array(rope.frequencies, np.float32)
    angles = np.outer(positions, frequencies).astype(np.float64)
    cos_sin = np.stack([np.cos(angles), np.sin(angles)]) * rope.scale
    return torch.from_numpy(cos_sin).float()
