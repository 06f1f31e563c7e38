"""Upper estimates of the peak memory of one rank of each role."""

from functools import cached_property
from typing import NamedTuple

from torch import nn

from rlmesh.config.schema import TrainerConfig
from rlmesh.generator.cache_layout import CacheLayout
from rlmesh.generator.types import Limits
from rlmesh.kernels.truncation import PORTABLE_LOGITS
from rlmesh.models.decoder import Decoder
from rlmesh.models.vision.encoder import CACHE_BYTES_PER_WEIGHT
from rlmesh.placement.hardware import GIB
from rlmesh.placement.nccl_buffers import nccl_bytes
from rlmesh.trainer.scoring import chunk_logits, has_no_wide_logits

_TRUNCATION_BYTES = 48  # for each logit that the portable top-k and top-p process at a time


class _ParameterCounts(NamedTuple):
    dense: int  # outside the experts
    experts: int

    @property
    def total(self) -> int:
        return self.dense + self.experts


class _Fp8Sizes(NamedTuple):
    num_parameters: int  # that are quantised
    stored_bytes: int  # of their values and scales
    conversion_bytes: int  # of the temporaries that quantising the largest weight takes


class MemoryEstimator:
    """Estimates the bytes that one rank needs, from its shard of the decoder.

    The decoder's weights need not be allocated. `truncates` says whether top-k or top-p is used.
    """

    def __init__(self, decoder: Decoder, device_type: str, truncates: bool) -> None:
        self._decoder = decoder
        self._spec = decoder.spec
        self._ranks = decoder.ranks
        self._kernels = decoder.kernels
        self._device_type = device_type
        self._truncates = truncates
        self._chunk_logits = chunk_logits(decoder, device_type, truncates)

    def generator_bytes(self, limits: Limits) -> int:
        caches = CacheLayout(self._decoder, limits).num_bytes
        num_logits = limits.max_sampled_rows * self._decoder.vocab_shard.size
        num_drafts = limits.max_sampled_rows - limits.max_sequences
        prefill = self._inference_bytes(limits.max_step_tokens + num_drafts, num_logits)
        # The CUDA graphs have a memory pool of their own, so the logits exist a second time.
        return prefill + self._logits_bytes(num_logits) + caches

    def reference_bytes(self, num_tokens: int) -> int:
        return self._inference_bytes(num_tokens, self._chunk_logits)

    def trainer_bytes(self, num_tokens: int, config: TrainerConfig, num_versions: int) -> int:
        """Estimate a trainer rank with micro-batches of `num_tokens`."""
        spec = self._spec
        # The head and one layer also exist unsharded: in bf16, and as fp32 gradients in flight.
        head = self._decoder.lm_head.numel()
        if self._decoder.layer_embeddings is not None:  # they are gathered with the head
            head += self._decoder.layer_embeddings.table.numel()
        head //= 4 if spec.lora_rank else 1
        # Before its gradient is in flight, the head's backward pass has all TP ranks' rows.
        in_backward = 6 * head + 2 * self._ranks.tp.size * self._decoder.lm_head.numel()
        layer = self._num_parameters.total // len(spec.layers)
        unsharded = max(14 * head, in_backward) + (10 if self._ranks.dp.size > 1 else 8) * layer

        if config.recompute:
            layer_inputs = num_tokens * 6 * spec.hidden_size
            saved_for_backward = len(spec.layers) * layer_inputs
            if config.shard_activations:  # one layer's are gathered at a time
                saved_for_backward = saved_for_backward // self._ranks.tp.size + layer_inputs
        else:
            saved_for_backward = num_tokens * len(spec.layers) * self._activation_bytes_per_token
            if not spec.lora_rank and not spec.fp8:  # the master weights, rounded to bf16
                saved_for_backward += 2 * self._num_parameters.total

        activations = num_tokens * self._temporary_bytes_per_token
        logits = self._logits_bytes(self._chunk_logits)
        temporaries = 2 * (activations + logits)
        state = self._training_state_bytes(config.offload_optimizer, num_versions)
        overhead = self._process_bytes + self._nccl_bytes(trains=True)
        return overhead + state + unsharded + saved_for_backward + temporaries

    def _training_state_bytes(self, offload: bool, num_versions: int) -> int:
        """Estimate the weights, the gradients, Adam's moments and the published versions."""
        decoder = self._decoder
        dp = self._ranks.dp.size
        num_sharded = self._num_sharded(self._num_parameters)
        if self._spec.lora_rank:
            num_trained = self._num_sharded(self._count_parameters(only_trained=True))
            num_frozen = num_sharded
        else:
            vision = decoder.vision.parameters() if decoder.vision else ()
            num_frozen = sum(p.numel() for p in vision if not p.requires_grad)
            num_trained = num_sharded - num_frozen // dp

        bytes_per_trained = 8  # the master weight and its gradient, in fp32
        if not offload or self._device_type == "cpu":
            bytes_per_trained += 8 + 2 * num_versions  # Adam's two moments, and bf16 copies
        fp8 = self._fp8.stored_bytes + self._fp8.conversion_bytes
        return num_trained * bytes_per_trained + 2 * num_frozen + fp8

    def _inference_bytes(self, num_tokens: int, num_logits: int) -> int:
        """Estimate a rank that only runs forward passes, without any KV cache."""
        num_bf16 = self._num_parameters.total - self._fp8.num_parameters
        weights = 2 * num_bf16 + self._fp8.stored_bytes
        temporaries = num_tokens * self._temporary_bytes_per_token + self._logits_bytes(num_logits)
        temporaries += 2 * self._fp8.conversion_bytes
        if self._kernels.fused:  # the operands and results of the check of cuBLAS's bits
            temporaries += 3 * self._decoder.lm_head.numel() + 3 * num_logits
        return self._process_bytes + self._nccl_bytes(trains=False) + weights + temporaries

    def _nccl_bytes(self, trains: bool) -> int:
        """Estimate NCCL's buffers. Any accelerator's own library is taken to need as much."""
        if self._device_type == "cpu":
            return 0
        ranks = self._ranks
        # Groups of the same ranks are one group, and within each of these sets a size fixes them.
        consecutive = {ranks.tp.size}
        strided = set()
        if trains:
            consecutive |= {group.size for group in ranks.kv_copies}
            strided = {ranks.dp.size, ranks.expert_copies.size if self._spec.num_experts else 1}
        all_to_all = {ranks.ep.size, ranks.tp.size if trains or self._truncates else 1}
        whole = {ranks.world.size}  # which is in both sets
        return nccl_bytes(
            [*consecutive, *strided - (whole & consecutive)],
            [*all_to_all, *strided - (whole & all_to_all)],
        )

    def _logits_bytes(self, num_logits: int) -> int:
        """Estimate the logits, with the temporaries of the softmax and of top-k and top-p."""
        is_narrow = has_no_wide_logits(self._decoder, self._device_type, self._truncates)
        total = num_logits * (4 if self._kernels.fused or is_narrow else 16)
        if self._truncates and self._ranks.tp.size > 1:
            total += 4 * num_logits  # a rank receives its rows in parts, and concatenates them
        if self._truncates and not self._kernels.fused:
            total += 4 * num_logits + _TRUNCATION_BYTES * min(num_logits, PORTABLE_LOGITS)
        return total

    @property
    def _process_bytes(self) -> int:
        """The overhead of a process, and of running a vision tower.

        On a CPU the former is Python with its libraries, and on an accelerator its context.
        """
        vision = self._decoder.vision
        tower = sum(p.numel() for p in vision.tower) if vision else 0
        overhead = GIB // 2 if self._device_type == "cpu" else GIB
        return overhead + tower * (6 + CACHE_BYTES_PER_WEIGHT)

    @cached_property
    def _num_parameters(self) -> _ParameterCounts:
        return self._count_parameters(only_trained=False)

    def _count_parameters(self, only_trained: bool) -> _ParameterCounts:
        def count(module: nn.Module) -> int:
            return sum(
                p.numel() for p in module.parameters() if p.requires_grad or not only_trained
            )

        experts = sum(map(count, self._decoder.experts()))
        return _ParameterCounts(dense=count(self._decoder) - experts, experts=experts)

    def _num_sharded(self, counts: _ParameterCounts) -> int:
        """Return how many of these parameters FSDP leaves on this rank."""
        ranks = self._ranks
        return counts.dense // ranks.dp.size + counts.experts // ranks.expert_copies.size

    @cached_property
    def _fp8(self) -> _Fp8Sizes:
        weights = [
            weight for module in self._decoder.fp8_modules() for weight in module.fp8.values()
        ]
        sizes = [weight.values.numel() for weight in weights]
        return _Fp8Sizes(
            num_parameters=sum(sizes),
            stored_bytes=sum(sizes) + sum(weight.scales.nbytes for weight in weights),
            conversion_bytes=8 * max(sizes, default=0),
        )

    @cached_property
    def _temporary_bytes_per_token(self) -> int:
        """What one layer needs for a token while it runs, and any embeddings for each layer."""
        embeddings = self._decoder.layer_embeddings
        embedding_bytes = embeddings.activation_bytes_per_token() if embeddings else 0
        return self._activation_bytes_per_token + embedding_bytes

    @cached_property
    def _activation_bytes_per_token(self) -> int:
        """The most that any layer saves of one token for the backward pass."""
        fused = max(layer.activation_bytes_per_token() for layer in self._decoder.layers)
        if self._kernels.fused:
            return fused
        # The portable kernels are many small operations, each of which saves its input.
        return fused * 3 * self._kernels.compute_dtype.itemsize // 2
