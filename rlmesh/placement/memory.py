"""How much memory one rank of each role needs at its peak, estimated from above."""

from dataclasses import dataclass
from functools import cached_property

from rlmesh.generator.types import Limits
from rlmesh.kernels.truncation import PORTABLE_LOGITS
from rlmesh.models.decoder import Decoder
from rlmesh.models.vision.encoder import CACHE_BYTES_PER_WEIGHT
from rlmesh.placement.hardware import GIB
from rlmesh.trainer.scoring import chunk_logits

_TRUNCATION_BYTES = 48  # for each logit that the portable top-k and top-p take at a time


@dataclass(frozen=True)
class Footprint:
    """Bytes for the rank whose shard `decoder` is. It need not be allocated."""

    decoder: Decoder
    device: str  # its type
    truncates: bool

    @property
    def cache_token(self) -> int:
        spec = self.decoder.spec
        return spec.num_layers * 2 * self.decoder.num_kv_heads * spec.head_dim * 2

    def generator(self, limits: Limits) -> int:
        cache = limits.num_pages * limits.page_size * self.cache_token
        logits = limits.max_sequences * self.decoder.vocab_shard.size
        # Once for prefill, and once more for the graphs, which have a pool of their own.
        return self._frozen(limits.max_step_tokens, logits) + self._logits(logits) + cache

    def reference(self, num_tokens: int) -> int:
        return self._frozen(num_tokens, chunk_logits(self.device))

    def trainer(self, num_tokens: int, recompute: bool, offload: bool, num_versions: int) -> int:
        spec, ranks, (dense, experts) = self.decoder.spec, self.decoder.ranks, self._parameters
        masters = dense // ranks.dp.size + experts // ranks.expert_copies.size
        head, frozen = self.decoder.lm_head.numel(), 0
        weights = self.decoder.vision.parameters() if self.decoder.vision else ()
        fixed = 0 if spec.lora_rank else sum(p.numel() for p in weights if not p.requires_grad)
        masters -= fixed // ranks.dp.size
        if spec.lora_rank:
            adapters = sum(p.numel() for p in self.decoder.parameters() if p.requires_grad)
            masters, frozen, head = adapters // ranks.dp.size, 2 * masters, head // 4
        # Masters and gradients in fp32; then Adam's two moments, and the published bf16 copies.
        state = frozen + masters * (
            8 if offload and self.device != "cpu" else 16 + 2 * num_versions
        )
        state += self._fp8[1] + self._fp8[2] + 2 * fixed
        # The head and a layer also exist whole: in bf16, and as fp32 gradients in flight.
        whole = 14 * head + 8 * (dense + experts) // spec.num_layers
        if recompute:
            kept = num_tokens * spec.num_layers * 6 * spec.hidden_size
        else:
            kept = num_tokens * spec.num_layers * self._layer_token
            kept += 0 if frozen or spec.fp8 else 2 * (dense + experts)  # the masters, rounded
        working = 2 * num_tokens * self._layer_token + 2 * self._logits(chunk_logits(self.device))
        return self._process + state + whole + kept + working

    def _frozen(self, num_tokens: int, num_logits: int) -> int:
        working = num_tokens * self._layer_token + self._logits(num_logits)
        # The operands and results of cuBLAS's bit check.
        checked = (3 * self.decoder.lm_head.numel() + 3 * num_logits) * self.decoder.kernels.fused
        weights = 2 * (sum(self._parameters) - self._fp8[0]) + self._fp8[1]
        return self._process + weights + working + checked + 2 * self._fp8[2]

    def _logits(self, num_logits: int) -> int:
        plain = num_logits * (4 if self.decoder.kernels.fused else 16)
        # Under TP a rank receives its rows in pieces, and joins them.
        truncation = 4 * num_logits if self.decoder.ranks.tp.size > 1 else 0
        if not self.decoder.kernels.fused:
            truncation += 4 * num_logits + _TRUNCATION_BYTES * min(num_logits, PORTABLE_LOGITS)
        return plain + truncation * self.truncates

    @property
    def _process(self) -> int:
        """Python with its libraries, or a device's context, and a vision tower at work."""
        tower = sum(p.numel() for p in self.decoder.vision.tower) if self.decoder.vision else 0
        return (GIB // 2 if self.device == "cpu" else GIB) + tower * (6 + CACHE_BYTES_PER_WEIGHT)

    @cached_property
    def _parameters(self) -> tuple[int, int]:
        """Those outside the experts, and those in them."""
        sizes = [(p.numel(), p.dim() == 3) for p in self.decoder.parameters()]
        return sum(n for n, expert in sizes if not expert), sum(n for n, expert in sizes if expert)

    @cached_property
    def _fp8(self) -> tuple[int, int, int]:
        """The numbers that are quantised, their bytes, and the bytes to convert one weight."""
        weights = [
            weight for module in self.decoder.fp8_modules() for weight in module.fp8.values()
        ]
        count = sum(weight.values.numel() for weight in weights)
        largest = max((weight.values.numel() for weight in weights), default=0)
        return count, count + sum(weight.scales.nbytes for weight in weights), 8 * largest

    @property
    def _layer_token(self) -> int:
        """What one layer keeps for the backward pass, for one token."""
        spec, tp = self.decoder.spec, self.decoder.ranks.tp.size
        queries, keys = spec.num_heads * spec.head_dim, self.decoder.num_kv_heads * spec.head_dim
        attention = 12 * spec.hidden_size + 8 * keys + 6 * queries // tp + 2 * queries * (tp > 1)
        mlp = (4 * spec.intermediate_size // tp + 2 * spec.intermediate_size) * (
            len(spec.moe_layers) < spec.num_layers
        )
        # A token's copy for each expert, on its way there and back; twice, as loads are uneven.
        experts = (
            2
            * spec.experts_per_token
            * (6 * spec.hidden_size + 6 * spec.moe_intermediate_size)
            // tp
        )
        fused = attention + max(mlp, experts)
        # The portable kernels are many small operations, each of which keeps its input.
        return (
            fused
            if self.decoder.kernels.fused
            else fused * 3 * self.decoder.kernels.compute_dtype.itemsize // 2
        )
