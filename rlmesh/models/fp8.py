"""Weights in FP8, with a scale for each 128 x 128 block of a Hugging Face tensor, on any sharding.

They are quantised from their bf16 values, so the reference, the trainer and an export all agree.
"""

import torch
from torch import Tensor

from rlmesh.kernels.quantize import (
    BLOCK,
    Quantized,
    block_amax,
    dequantize,
    quantize_blocks,
    quantize_torch,
)
from rlmesh.models.decoder import Decoder
from rlmesh.models.state_dict import sharded_state_dict
from rlmesh.parallel.collectives import RankGroup
from rlmesh.parallel.sharded_tensor import ShardedTensor, ShardSpec, all_rows, local_rows

SCALE_SUFFIX = "_scale_inv"  # a weight's scales are stored under its name followed by this
QUANTIZATION_CONFIG = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}


def quantize_weight(
    weight: Tensor,
    shards: list[ShardSpec] | None = None,
    group: RankGroup = RankGroup(),
    num_fused: int = 1,
) -> Quantized:
    """Quantise `weight` [..., rows, K] in blocks of 128 x 128.

    It is one whole tensor, or else this rank's `shards` of several, concatenated. The first
    `num_fused` shards are of the same tensor. A block may span ranks, so all ranks of `group` call
    this together.
    """
    row_blocks = []  # the block that each row belongs to, numbered through all of the tensors
    num_blocks = 0
    for count, shard in enumerate(shards or [ShardSpec.split(weight.shape[-2], group)], 1):
        rows = torch.arange(shard.start, shard.start + shard.size, device=weight.device)
        row_blocks.append(num_blocks + rows // BLOCK)
        if count >= num_fused:
            num_blocks += -(-shard.total // BLOCK)
    weight = weight.bfloat16()
    row_amax = block_amax(weight)  # [..., rows, K / 128]
    block_index = torch.cat(row_blocks)[:, None].expand_as(row_amax)
    amax = row_amax.new_zeros(*row_amax.shape[:-2], num_blocks, row_amax.shape[-1])
    amax.scatter_reduce_(-2, block_index, row_amax, "amax")
    group.all_reduce_max_(amax)
    return quantize_torch(weight, amax.gather(-2, block_index))


def requantize(decoder: Decoder, frozen_too: bool = False) -> None:
    """Recompute a trainer's FP8 weights from its masters. All of its ranks call this together."""
    has_tensor_cores = decoder.kernels.fp8_tensor_cores
    for module in decoder.fp8_modules():
        for name, fp8_weight in module.fp8.items():
            master = module.get_parameter(name)
            if not (master.requires_grad or frozen_too):
                continue
            weight = all_rows(master.detach().bfloat16())
            if has_tensor_cores and fp8_weight.rows_per_scale == BLOCK:
                quantize_blocks(weight, fp8_weight)
            else:
                shards = module.weight_shards[name]
                fp8_weight.copy_(quantize_weight(weight, shards, module.group, module.num_fused))


def inference_state_dict(decoder: Decoder) -> dict[str, ShardedTensor]:
    """Return the sharded state dict as a generator holds it: with FP8 values and scales, if any."""
    state_dict = sharded_state_dict(decoder)
    if not decoder.spec.fp8:
        return state_dict
    values = {}  # by the id of the parameter
    scales = {}
    for module in decoder.fp8_modules():
        for name, fp8_weight in module.fp8.items():
            parameter = module.get_parameter(name)
            _, rows = local_rows(parameter)
            values[id(parameter)] = fp8_weight.values[rows.start : rows.stop]
            scales[id(parameter)] = fp8_weight.scales[rows.start : rows.stop]
    state_dict |= sharded_state_dict(decoder, lambda parameter: values.get(id(parameter)))
    named_scales = sharded_state_dict(decoder, lambda parameter: scales.get(id(parameter)))
    return state_dict | {name + SCALE_SUFFIX: shard for name, shard in named_scales.items()}


def inference_dtype(name: str, shard: ShardedTensor) -> torch.dtype:
    """Return the dtype in which a generator holds this tensor. A master weight becomes bf16."""
    is_quantized = name.endswith(SCALE_SUFFIX) or shard.tensor.element_size() == 1
    return shard.tensor.dtype if is_quantized else torch.bfloat16


def as_bf16(state_dict: dict[str, ShardedTensor], name: str) -> Tensor:
    """Return a weight of an inference state dict in bf16. Quantising it gives the same FP8 back."""
    values = state_dict[name].tensor
    if name + SCALE_SUFFIX not in state_dict:
        return values
    scales = state_dict[name + SCALE_SUFFIX].tensor
    return dequantize(Quantized(values, scales), torch.bfloat16)
