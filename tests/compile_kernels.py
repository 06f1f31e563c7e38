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

from rlmesh.kernels import (
    attention,
    attention_backward,
    fp8,
    fp8_backward,
    gradient_matmul,
    grouped,
    long_decode,
    matmul,
)
from rlmesh.kernels.delta_net.types import DeltaNetHeads, DeltaNetWeights
from rlmesh.kernels.latent import LatentNorm
from rlmesh.kernels.metadata import AttentionMetadata, SharedPrefix, Span
from rlmesh.kernels.quantize import Quantized, quantize_blocks
from rlmesh.kernels.registry import KERNELS, get_kernels
from rlmesh.kernels.rope import CacheWrite, QKNorm, Rotation
from rlmesh.kernels.router import Routing
from rlmesh.kernels.softmax import SoftmaxTerm
from rlmesh.kernels.state_tree import StateTree
from rlmesh.kernels.swiglu import GELU_TANH, SIGMOID, SILU, Activation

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
    for M in (64, 1024, 4096):
        kernels.gradient_matmul(zeros(M, 64), zeros(64, 1024), torch.bfloat16)
        kernels.accumulate_matmul(torch.zeros(M, 1024), zeros(64, M).T, zeros(64, 1024))
    kernels.column_sums(zeros(2, 64))
    kernels.row_squares(torch.zeros(2, 64))
    ends = torch.zeros(4, dtype=torch.int32)
    for M in (8, 512):
        kernels.grouped_matmul(zeros(M, 64), zeros(4, 64, 64), ends)
        kernels.grouped_matmul(zeros(M, 64), zeros(4, 64, 64).mT, ends)
    kernels.grouped_weight_grad(zeros(8, 64), zeros(8, 64), ends)
    for rows in (16, 256):  # gpt-oss's experts in decoding and in training
        x = torch.empty(4 * rows, 2880, dtype=torch.bfloat16)
        weights = torch.empty(4, 2880, 2880, dtype=torch.bfloat16)
        kernels.grouped_matmul(x, weights, ends, weights[:, 0].contiguous())
    kernels.grouped_matmul(x, weights.mT, ends)
    kernels.grouped_weight_grad(x, x, ends, torch.empty(weights.shape))
    kernels.unrounded_matmul(zeros(128, 2880), zeros(32, 2880), zeros(32))
    kernels.route(zeros(2, 512), Routing(experts_per_token=10, normalize=False))
    in_groups = Routing(experts_per_token=8, scoring="sigmoid", num_groups=8, groups_per_token=4)
    kernels.route(torch.zeros(2, 256), in_groups, torch.zeros(256))
    kernels.combine_backward(zeros(2, 64), zeros(4, 64), ends.long().view(2, 2), torch.zeros(2, 2))
    kernels.sort(ends.long(), 4)
    kernels.combine(zeros(4, 64), ends.long().view(2, 2), torch.zeros(2, 2))
    for activation in (SILU, GELU_TANH, SIGMOID, Activation("clamped", 1.702, 7.0)):
        backward(kernels.swiglu(zeros(2, 64), None, activation))
    backward(kernels.rms_norm(zeros(2, 2560), zeros(2560), 1e-6, 1.0))
    backward(kernels.rms_norm(zeros(2, 128), None, 1e-6))
    partial_rotation = Rotation(torch.zeros(2, 32), torch.zeros(2, 32))
    qkv_norm = QKNorm(zeros(2, 256), 1e-6, 1.0, values=True)
    backward(*kernels.rope(zeros(2, 16, 256), 8, partial_rotation, qkv_norm, None))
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
    kernels.softcap_(zeros(2, 2048), 30.0)
    kernels.softcap_backward_(zeros(2, 2048), zeros(2, 2048), 30.0)
    kernels.entropy(zeros(2, 2048), 1.0, torch.ones(2))
    for depth in (1, 4):
        kernels.find_drafts(ends, ends[None, :3], depth)
    logits = zeros(4, 2048)
    ones = torch.ones(4)
    found = kernels.find_cutoff(logits, ones, ones.long(), ones.double())
    for cutoff in (None, found, found._replace(keep_column=ends)):
        block_max, sums, _ = kernels.block_sums(logits, ones, cutoff)
        masses, _, _ = kernels.normalize(block_max, sums)
        choice = (torch.zeros(4, 2, dtype=torch.float64), ones.bool())
        blocks, block_logits = kernels.draw_block(logits, cutoff, 0, block_max, masses, *choice)
        kernels.draw_token(block_logits, blocks, ones, *choice)
        kernels.weighted_softmax(logits, 1.0, [SoftmaxTerm(ones, ones, cutoff)])
        kernels.weighted_softmax(
            logits, 1.0, [SoftmaxTerm(ones, ones), SoftmaxTerm(ones, ones, cutoff)]
        )


def launch_wide_attention():
    """A window with sinks, heads of 512, and GLM-4.7-Flash's latents: the most shared memory."""
    kernels = KERNELS["triton"]

    def zeros(*shape):
        return torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True)

    metadata = AttentionMetadata.of([Span(0, 2, np.arange(2))], 1, 2, 128, torch.device("cpu"))
    metadata = replace(metadata, readers_end=metadata.positions)
    for dim, window, sinks in [(256, 1024, zeros(8)), (512, 0, None)]:
        q, kv = zeros(2, 8, dim), zeros(2, 4, dim)
        kernels.attention(q, kv, kv, metadata, 0.1, window, sinks).backward(q)
    with torch.no_grad():
        rotation = Rotation(torch.zeros(2, 32), torch.zeros(2, 32))
        weights = (zeros(20, 192, 512), LatentNorm(zeros(512), 1e-6))
        q, k = kernels.absorb(zeros(2, 20, 256), zeros(2, 576), *weights, rotation, True, None)
        kernels.attention(q, k, k[..., :512], metadata, 0.1)
        kernels.head_matmul(zeros(1024, 2, 512), zeros(2, 256, 512))


def launch_delta_net():
    heads = DeltaNetHeads(16, 32, 128, 128)
    shapes = [(2, 12288), (2, 64), (8192, 4), (32,), (32,), (128,)]
    qkvz, ba, *weights = (torch.zeros(s, dtype=torch.bfloat16, requires_grad=True) for s in shapes)
    tree = StateTree([Span(0, 2, np.arange(2))], qkvz.device)
    out = KERNELS["triton"].gated_delta_net(qkvz, ba, DeltaNetWeights(*weights), 1e-6, heads, tree)
    out.backward(torch.zeros_like(out))


def launch_fp8():
    kernels = get_kernels("triton", in_fp8=True)
    x = torch.zeros(4096, 256, dtype=torch.bfloat16)
    weights = Quantized.empty((4, 256, 256), x.device)
    ends = torch.zeros(4, dtype=torch.int32)
    for M, rows_per_scale in [(1, 1), (64, 128), (2048, 128), (4096, 128)]:
        kernels.fp8_matmul(x[:M], Quantized.empty((1024, 256), x.device, rows_per_scale), None)
        kernels.fp8_grouped_matmul(x[:M], replace(weights, rows_per_scale=rows_per_scale), ends)
    quantize_blocks(x[:1024], weights)
    kernels.dequantize(Quantized.empty((64, 512), x.device), x.dtype)
    gradient = fp8_backward.OutputGradient(x)
    gradient.of_input(x[:256].float())
    gradient.of_weight(x)
    kernels.add_rms_norm(x, x.float(), x[0], 1e-6, kernels.fp8_buffer(*x.shape, x.device))
    kernels.swiglu(x, kernels.fp8_buffer(4096, 128, x.device))


def main(capability):
    card = CARDS[capability]
    compiled = []
    run = triton.JITFunction.run
    driver = mock.Mock(get_current_device=lambda: 0)
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)
    modules = (matmul, gradient_matmul, attention, attention_backward, long_decode, fp8, grouped)
    for module in modules:
        module.device_limits = lambda _: card

    def compile_only(self, *args, **options):
        compiled.append(run(self, *args, **{**options, "warmup": True}))

    triton.JITFunction.run = compile_only
    launch_everything()
    launch_wide_attention()
    launch_delta_net()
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
