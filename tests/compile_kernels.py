"""Compile every Triton kernel for a card that is not there: python -m tests.compile_kernels 90.

Launches are intercepted, so the launchers' own tiles and options are what gets compiled.
"""

import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from rlmesh.kernels import attention, fp8, fp8_backward, long_decode, matmul
from rlmesh.kernels.metadata import AttentionMetadata, SharedPrefix, Span
from rlmesh.kernels.quantize import Quantized, quantize_blocks
from rlmesh.kernels.registry import KERNELS, get_kernels
from rlmesh.kernels.rope import CacheWrite, QKNorm, Rotation
from rlmesh.kernels.softmax import SoftmaxTerm

# By compute capability.
CARDS = {86: matmul.DeviceLimits(80, 101_376), 90: matmul.DeviceLimits(132, 232_448)}


def launch_everything():
    kernels = KERNELS["triton"]
    cpu = torch.device("cpu")

    def zeros(*shape, dtype=torch.bfloat16):
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    def backward(*outputs):
        torch.autograd.backward(outputs, [torch.zeros_like(output) for output in outputs])

    for M, N in [
        (16, 1024),
        (16, 16384),
        (64, 1024),
        (256, 2048),
        (256, 4096),
        (256, 8192),
        (8192, 1024),
    ]:
        kernels.matmul(zeros(M, 64), zeros(N, 64), None)
    backward(
        *kernels.add_rms_norm(
            zeros(2, 1024), zeros(2, 1024, dtype=torch.float32), zeros(1024), 1e-6
        )
    )
    ends = torch.zeros(4, dtype=torch.int32)
    for M in (8, 512):
        kernels.grouped_matmul(zeros(M, 64), zeros(4, 64, 64), ends)
        kernels.grouped_matmul(zeros(M, 64), zeros(4, 64, 64).mT, ends)
    kernels.grouped_weight_grad(zeros(8, 64), zeros(8, 64), ends, torch.float32)
    kernels.sort(ends.long(), 4)
    kernels.combine(zeros(4, 64), ends.long().view(2, 2), torch.zeros(2, 2))
    backward(kernels.swiglu(zeros(2, 64)))
    for dim in (64, 128):
        rotation = Rotation(torch.zeros(2, dim // 2), torch.zeros(2, dim // 2))
        cache = CacheWrite(zeros(16, 8, dim), zeros(16, 8, dim), torch.arange(2))
        kernels.rope(zeros(2, 32, dim), 16, rotation, None, cache)
        q, k, v = kernels.rope(zeros(2, 32, dim), 16, rotation, QKNorm(zeros(2, dim), 1e-6), None)
        span = [Span(0, 2, np.arange(2))]
        metadata = AttentionMetadata.of(span, 16, 2, attention.SMALL_TILE_ROWS, cpu)
        for shared in (None, SharedPrefix(metadata.tiles, metadata.positions)):
            kernels.attention(q, k, v, replace(metadata, shared_prefix=shared), 0.1)
        kernels.attention(q, k, v, replace(metadata, max_seq_len=4096), 0.1)
        metadata = AttentionMetadata.of(span, 1, 2, kernels.tile_rows, cpu)
        backward(kernels.attention(q, k, v, replace(metadata, readers_end=metadata.positions), 0.1))
    kernels.entropy(zeros(2, 2048), 1.0, torch.ones(2))
    logits = zeros(4, 2048)
    ones = torch.ones(4)
    found = kernels.find_cutoff(logits, ones, ones.long(), ones.double())
    for cutoff in (None, found, found._replace(keep_column=ends)):
        kernels.block_sums(logits, ones, cutoff)
        kernels.weighted_softmax(logits, 1.0, [SoftmaxTerm(ones, ones, cutoff)])
        kernels.weighted_softmax(
            logits, 1.0, [SoftmaxTerm(ones, ones), SoftmaxTerm(ones, ones, cutoff)]
        )


def launch_fp8():
    kernels = get_kernels("triton", in_fp8=True)
    x = torch.zeros(4096, 256, dtype=torch.bfloat16)
    weights = Quantized.empty((4, 256, 256), x.device)
    ends = torch.zeros(4, dtype=torch.int32)
    for M, rows_per_scale in [(1, 1), (64, 128), (2048, 128), (4096, 128)]:
        kernels.fp8_matmul(x[:M], Quantized.empty((1024, 256), x.device, rows_per_scale), None)
        kernels.fp8_grouped_matmul(x[:M], replace(weights, rows_per_scale=rows_per_scale), ends)
    quantize_blocks(x[:1024], weights)
    fp8_backward._right_operand(x)
    fp8_backward._left_operands(x)
    kernels.add_rms_norm(x, x.float(), x[0], 1e-6, kernels.fp8_buffer(*x.shape, x.device))
    kernels.swiglu(x, kernels.fp8_buffer(4096, 128, x.device))


def main(capability):
    card = CARDS[capability]
    compiled = []
    run = triton.JITFunction.run
    driver = mock.Mock(get_current_device=lambda: 0)
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    for module in (matmul, attention, long_decode, fp8):
        module.device_limits = lambda _: card

    def compile_only(self, *args, **options):
        compiled.append(run(self, *args, **{**options, "warmup": True}))

    triton.JITFunction.run = compile_only
    launch_everything()
    if capability >= 90:
        launch_fp8()
    for kernel in compiled:
        if "fp8" in kernel.name:  # two instructions would be two ways to add
            assert "e4m3.e4m3" in kernel.asm["ptx"]
            assert "mma.sync" not in kernel.asm["ptx"]
        print(kernel.name, kernel.metadata.shared)
    return any(kernel.metadata.shared > card.shared_memory_bytes for kernel in compiled)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1])))
