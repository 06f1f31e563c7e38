"""Small random models saved by transformers, and short ways to build rlmesh's parts on them."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np
import torch
from transformers.core_model_loading import revert_weight_conversion

from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.generator.runner import Runner
from rlmesh.generator.work import Limits
from rlmesh.kernels.sets import KERNELS, choose_cpu_kernels, kernel_set
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_spec
from rlmesh.models.hf.tokenizer import load_tokenizer
from rlmesh.models.hf.weights import load_weights
from rlmesh.models.pieces import gradient_pieces, pieces
from rlmesh.models.sharding import Ranks
from rlmesh.trainer.trainer import Trainer
from rlmesh.types import Episode, Request, Sampling, TokenSequence, Trajectory
from scripts.random_models import SMALL, SMALL_QWEN3, SMALL_QWEN3_MOE

CPU = torch.device("cpu")
MAX_CONTEXT = 256
NUM_TOKEN_IDS = 259
_STRETCHED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_LLAMA = SMALL | {"model_type": "llama"}
MODELS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "llama3-rope": _LLAMA
    | {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
        | _STRETCHED
    },
    "llama-biases": _LLAMA
    | {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6}
    | {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}},
    "qwen2": SMALL | {"model_type": "qwen2", "rope_parameters": {"rope_type": "yarn"} | _STRETCHED},
    "qwen3": SMALL_QWEN3,
    "qwen3-moe": SMALL_QWEN3_MOE,
    "qwen3-moe-mixed": SMALL_QWEN3_MOE
    | {"num_experts": 6, "mlp_only_layers": [0], "norm_topk_prob": False},
    "granite-moe": SMALL
    | {"model_type": "granitemoe", "num_local_experts": 8, "num_experts_per_tok": 4}
    | {"num_attention_heads": 4, "intermediate_size": 48, "tie_word_embeddings": True}
    | {"embedding_multiplier": 3.0, "residual_multiplier": 0.6}
    | {"attention_multiplier": 0.2, "logits_scaling": 1.5},
}


def as_saved(model, tensors):
    """transformers stacks experts when it loads them. This gives the names in a folder."""
    return revert_weight_conversion(model, tensors)


@cache
def spec_of(folder):
    return read_spec(folder, len(load_tokenizer(folder)))


@cache
def kernels_name(folder, device):
    shapes = Decoder(spec_of(folder), KERNELS["torch-fp32"]).matmul_shapes()
    return "triton" if device.type == "cuda" else choose_cpu_kernels(shapes)


def default_kernels(folder, device):
    return KERNELS[kernels_name(folder, device)]


def decoder(
    folder,
    device=CPU,
    trainable=False,
    kernels=None,
    ranks=Ranks(),
    lora_rank=0,
    fp8=False,
    vision=None,
):
    spec = replace(spec_of(folder), lora_rank=lora_rank, lora_scale=2.0, fp8=fp8)
    spec = replace(spec, vision=replace(spec.vision, trains=vision)) if vision else spec
    model = Decoder(spec, kernels or kernel_set(kernels_name(folder, device), in_fp8=fp8), ranks)
    return load_weights(model.allocate(device, MAX_CONTEXT + 16, trainable))


def trainer(folder, device=CPU, kl=0.0, kernels=None, ranks=Ranks(), fp8=False, **settings):
    config = TrainerConfig(
        **{"lr": 1e-2, "microbatch_tokens": 4096, "max_grad_norm": 1e9, **settings}
    )
    model = decoder(folder, device, True, kernels, ranks, config.lora_rank, fp8, config.vision)
    return Trainer(model, config, AlgorithmConfig(kl=kl))


def named_tensors(model, gradients=False):
    found = gradient_pieces(model) if gradients else pieces(model)
    return {name: piece.tensor for name, piece in found.items()}


def runner(model, **limits):
    roomy = {
        "max_context": MAX_CONTEXT,
        "max_sequences": 256,
        "max_step_tokens": 2048,
        "decode_steps": 4,
        "page_size": 16,
        "cache_tokens": 16384,
    }
    return Runner(model, Limits(**{**roomy, **limits}))


def generator(model, **limits):
    from rlmesh.generator.generator import Generator

    return Generator(runner(model, **limits))


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def group(prompt, size, max_tokens, sampling=None, draw=0, **ends):
    sampling = sampling or Sampling()
    return [Request(prompt, max_tokens, sampling, (0, 0, draw, i, 0), **ends) for i in range(size)]


def trajectories(requests, samples):
    """With advantages that differ, so that there is a gradient."""
    return [
        Trajectory(
            np.array(request.prompt + sample.tokens),
            len(request.prompt) + np.arange(len(sample.tokens)),
            sample.logprobs,
            advantage=index % 3 - 0.8,
            images=request.images,
        )
        for index, (request, sample) in enumerate(zip(requests, samples, strict=True))
    ]


def request_groups(sample):
    """For a `Rollout` whose every request goes to `sample`."""
    return lambda episodes: SimpleNamespace(sample=sample, end_episode=lambda: None)


def episode(**fields):
    plain = {"task": None, "row": 0, "group": 0, "episode": 0, "version": 0, "finish": "stop"}
    messages = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "text"}]
    plain |= {"messages": messages, "prompt_messages": 1, "completion": "text"}
    return Episode(**{**plain, "sequences": [TokenSequence([0, 1], [None, -1.0])], **fields})


def same_bits(first, second):
    """Whether two lists of fp32 arrays are identical, byte for byte."""
    return [a.tobytes() for a in first] == [b.tobytes() for b in second]
