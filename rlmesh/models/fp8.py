"""Weights in FP8. Blocks of 128 x 128 follow each Hugging Face tensor, on any sharding.

They are quantised from their bf16 values, so the reference, the trainer and an export all agree.
"""

import torch
from torch import Tensor

from rlmesh.kernels.quantize import (
    BLOCK,
    Quantized,
    dequantize,
    quantize_blocks,
    quantize_torch,
    row_peaks,
)
from rlmesh.models.decoder import Decoder
from rlmesh.models.layers.linear import Shard
from rlmesh.models.state_dict import sharded_state_dict
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardedTensor, all_rows, local_rows

SCALES = "_scale_inv"  # after a weight's name
# A folder's `quantization_config`.
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def quantize_weight(
    weight: Tensor, shards: list[Shard] | None = None, group: RankGroup = RankGroup()
) -> Quantized:
    """`weight` [..., rows, K] is one whole tensor, or else `shards` of several, end to end."""
    blocks, num_blocks = [], 0
    for shard in shards or [Shard.of(weight.shape[-2], group)]:
        rows = torch.arange(shard.start, shard.start + shard.size, device=weight.device)
        blocks.append(num_blocks + rows // BLOCK)
        num_blocks += -(-shard.total // BLOCK)
    weight = weight.bfloat16()
    peaks = row_peaks(weight)
    owners = torch.cat(blocks)[:, None].expand_as(peaks)
    highest = peaks.new_zeros(*peaks.shape[:-2], num_blocks, peaks.shape[-1])
    group.all_reduce_max_(highest.scatter_reduce_(-2, owners, peaks, "amax"))
    return quantize_torch(weight, highest.gather(-2, owners))


def requantize(decoder: Decoder, frozen_too: bool = False) -> None:
    """Bring a trainer's FP8 weights up to its masters. All of its ranks call this together."""
    for module in decoder.fp8_modules():
        for name, target in module.fp8.items():
            master = module.get_parameter(name)
            if master.requires_grad or frozen_too:
                weight = all_rows(master.detach().bfloat16())
                if decoder.kernels.fp8_tensor_cores and target.alike == BLOCK:
                    quantize_blocks(weight, target)
                    continue
                new = quantize_weight(weight, module.rows[name], module.group)
                for old_part, new_part in zip(target, new, strict=True):
                    old_part.copy_(new_part)


def inference_state_dict(decoder: Decoder) -> dict[str, ShardedTensor]:
    """As `pieces`, but as a generator holds them: in FP8, with values and scales."""
    found = sharded_state_dict(decoder)
    if not decoder.spec.fp8:
        return found
    values, scales = {}, {}
    for module in decoder.fp8_modules():
        for name, quantized in module.fp8.items():
            key, rows = id(parameter := module.get_parameter(name)), local_rows(parameter)[1]
            values[key], scales[key] = (part[rows.start : rows.stop] for part in quantized)
    named_scales = sharded_state_dict(decoder, lambda parameter: scales.get(id(parameter)))
    found |= sharded_state_dict(decoder, lambda parameter: values.get(id(parameter)))
    return found | {name + SCALES: piece for name, piece in named_scales.items()}


def inference_dtype(name: str, piece: ShardedTensor) -> torch.dtype:
    """A master is served in bf16."""
    is_quantized = name.endswith(SCALES) or piece.tensor.element_size() == 1
    return piece.tensor.dtype if is_quantized else torch.bfloat16


def as_bf16(served: dict[str, ShardedTensor], name: str) -> Tensor:
    """A weight that is served as that one is."""
    if name + SCALES not in served:
        return served[name].tensor
    return dequantize(Quantized(served[name].tensor, served[name + SCALES].tensor), torch.bfloat16)
