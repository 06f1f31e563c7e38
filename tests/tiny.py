"""Small random models saved by transformers, and short ways to build rlmesh's parts on them."""

import logging
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain, zip_longest
from types import SimpleNamespace

import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from rlmesh.config.schema import AlgorithmConfig, TrainerConfig
from rlmesh.generator.runner import ModelRunner
from rlmesh.generator.types import Limits
from rlmesh.kernels.registry import KERNELS, choose_cpu_kernels, get_kernels
from rlmesh.models.decoder import Decoder
from rlmesh.models.families import read_spec
from rlmesh.models.fp8 import requantize
from rlmesh.models.hf.peft_format import is_adapter_folder
from rlmesh.models.hf.tokenizer import load_tokenizer, open_model
from rlmesh.models.hf.weights import load_weights
from rlmesh.models.state_dict import sharded_gradients, sharded_state_dict
from rlmesh.parallel.sharding import Ranks
from rlmesh.run.adapters import with_lora
from rlmesh.samples import ArrayEpisode, Sample
from rlmesh.trainer.batching import split_across_ranks
from rlmesh.trainer.trainer import Trainer
from rlmesh.types import (
    BatchSize,
    Episode,
    Request,
    RequestOutput,
    Sampling,
    TokenSequence,
    Trajectory,
)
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


def in_transformers(folder, dtype):
    [architecture] = transformers.AutoConfig.from_pretrained(folder).architectures
    return getattr(transformers, architecture).from_pretrained(folder, dtype=dtype)


def as_saved(model, tensors):
    """transformers stacks experts when it loads them. This gives the names in a folder."""
    return revert_weight_conversion(model, tensors)


@cache
def spec_of(folder):
    if is_adapter_folder(folder):
        return open_model(folder)[1]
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
    lora_targets=(),
):
    spec = spec_of(folder)
    alpha = None if spec.adapter_folder else 2.0 * lora_rank
    lora = TrainerConfig(lora_rank=lora_rank, lora_alpha=alpha, lora_targets=lora_targets)
    spec = replace(with_lora(spec, lora, seed=0), fp8=fp8)
    spec = replace(spec, vision=replace(spec.vision, trains=vision)) if vision else spec
    model = Decoder(spec, kernels or get_kernels(kernels_name(folder, device), in_fp8=fp8), ranks)
    return load_weights(model.allocate(device, MAX_CONTEXT + 32, trainable))


def trainer(folder, device=CPU, kl=0.0, kernels=None, ranks=Ranks(), fp8=False, **settings):
    config = TrainerConfig(
        **{"lr": 1e-2, "microbatch_tokens": 4096, "max_grad_norm": 1e9, **settings}
    )
    model = decoder(
        folder,
        device,
        True,
        kernels,
        ranks,
        config.lora_rank,
        fp8,
        config.vision,
        config.lora_targets,
    )
    return Trainer(model, config, AlgorithmConfig(kl=kl))


def named_tensors(model, gradients=False):
    found = sharded_gradients(model) if gradients else sharded_state_dict(model)
    return {name: shard.tensor for name, shard in found.items()}


def runner(model, **limits):
    roomy = {
        "max_context": MAX_CONTEXT,
        "max_sequences": 256,
        "max_step_tokens": 2048,
        "decode_steps": 4,
        "page_size": 16,
        "cache_tokens": 16384,
        "window_cache_tokens": 16384,
        "cache_states": 64,
    }
    return ModelRunner(model, Limits(**{**roomy, **limits}))


def generator(model, **limits):
    from rlmesh.generator.generator import Generator

    return Generator(runner(model, **limits))


def generate_with_hints(generator, requests, samples, wrong_every=7):
    """Generate with `samples` among the texts to draft from, as a random model repeats little.

    Some of their tokens are changed, so that drafts are also rejected.
    """
    hints = [generator._draft_groups.add(request.prompt) for request in requests[: len(samples)]]
    for number, (hint, sample) in enumerate(zip(hints, samples, strict=True)):
        is_wrong = (np.arange(len(sample.tokens)) + number + 1) % wrong_every == 0
        hint.extend(np.where(is_wrong, 0, sample.tokens))
    return generator.generate(requests)


def random_tokens(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def group(prompt, size, max_tokens, sampling=None, draw=0, **ends):
    sampling = sampling or Sampling()
    return [Request(prompt, max_tokens, sampling, (0, 0, draw, i, 0), **ends) for i in range(size)]


def trajectory(tokens, sampled, logprobs=0.0, **fields):
    """`sampled` are the positions that have `logprobs`."""
    aligned = np.full(len(tokens), np.nan, np.float32)
    aligned[np.asarray(sampled)] = logprobs
    return Trajectory(np.asarray(tokens), aligned, **fields)


def trajectories(requests, samples):
    """With advantages that differ, so that there is a gradient."""
    return [
        trajectory(
            np.concatenate([request.prompt, sample.tokens]),
            len(request.prompt) + np.arange(len(sample.tokens)),
            sample.logprobs,
            advantages=index % 3 - 0.8,
            images=request.images,
        )
        for index, (request, sample) in enumerate(zip(requests, samples, strict=True))
    ]


def sampled_logprobs(trajectory):
    return trajectory.logprobs[trajectory.sampled]


def _own_microbatches(trainer, batch):
    dp = trainer.decoder.ranks.dp
    shares = split_across_ranks(batch, trainer.config.microbatch_tokens, dp.size)
    return [batch[part] for part in shares[dp.rank]]


def _in_order(trainer, own):
    """Return all DP ranks' results, in the order of their micro-batches."""
    ranks = trainer.decoder.ranks
    by_rank = ranks.world.all_gather_object(own)[:: ranks.tp.size]
    return [result for one in zip_longest(*by_rank) for result in one if result is not None]


def backward(trainer, batch, reference, sampling, size=None):
    """Do on every rank what a session's driver does: leave a batch's whole, clipped gradient."""
    if reference is not None:
        batch = [
            replace(t, reference_logprobs=trajectory(t.tokens, t.sampled, logprobs).logprobs)
            for t, logprobs in zip(batch, reference, strict=True)
        ]
    counts = [t.num_sampled for t in batch]
    size = size or BatchSize(len(batch), sum(counts), max(counts))
    trainer.zero_grad()
    own = trainer.forward_backward(_own_microbatches(trainer, batch), sampling, size)
    norm = trainer.optimizer.clip_gradient(trainer.config.max_grad_norm)
    results = _in_order(trainer, own)
    return SimpleNamespace(
        trainer_logprobs=[s.logprobs for result in results for s in result.scores],
        logit_checksums=[s.logit_checksums for result in results for s in result.scores],
        loss=float(sum(result.loss for result in results)),
        kl=float(sum(result.kl for result in results)),
        entropy=sum(result.entropy for result in results) / sum(counts),
        clipped=sum(result.num_clipped for result in results) / sum(counts),
        norm=norm,
    )


def gradients_by_threads(trainer, batch):
    """The whole gradient's bytes and its norm, for each of several numbers of threads."""
    threads = torch.get_num_threads()
    found = []
    try:
        for count in (1, 2, 3):
            torch.set_num_threads(count)
            norm = backward(trainer, batch, None, Sampling()).norm
            gradients = named_tensors(trainer.decoder, gradients=True).values()
            found.append((norm, *(gradient.numpy().tobytes() for gradient in gradients)))
    finally:
        torch.set_num_threads(threads)
    return found


def apply(trainer):
    """Take a step along the gradient that `backward` has left."""
    trainer.optimizer.step(trainer.config.lr)
    trainer.zero_grad()
    requantize(trainer.decoder)


def rescore(trainer, batch, sampling, weights):
    with trainer.using_weights(weights):
        own = trainer.logprobs(_own_microbatches(trainer, batch), sampling)
    return [scores.logprobs for scores in chain(*_in_order(trainer, own))]


def output(tokens, logprob=-1.0):
    """What a generator that had sampled these tokens would return."""
    logprobs = np.full(len(tokens), logprob, np.float32)
    checksums = np.zeros(len(tokens), np.uint16)
    return RequestOutput(np.array(tokens, np.int32), logprobs, checksums, "stop", 0)


def request_groups(sample):
    """For a `Rollout` whose every request goes to `sample`."""
    return lambda episodes: SimpleNamespace(sample=sample, end_episode=lambda: None)


def episode(**fields):
    plain = {"task": None, "row": 0, "group": 0, "episode": 0, "version": 0, "finish": "stop"}
    messages = [{"role": "user", "content": "Ask"}, {"role": "assistant", "content": "text"}]
    plain |= {"messages": messages, "prompt_messages": 1, "completion": "text"}
    return Episode(**{**plain, "sequences": [TokenSequence([0, 1], [None, -1.0])], **fields})


def array_episode(tokens, **fields):
    """As the driver holds it, with all but the first of its tokens sampled."""
    first, *rest = tokens
    samples = [Sample.from_tokens([first], rest)]
    plain = vars(episode(**fields)) | {"sequences": []}
    return ArrayEpisode(**plain, samples=samples, num_sampled=len(rest))


@contextmanager
def logged_warnings():
    """A list that gets the text of each of rlmesh's warnings."""
    texts, handler = [], logging.Handler(logging.WARNING)
    handler.emit = lambda record: texts.append(record.getMessage())
    logging.getLogger("rlmesh").addHandler(handler)
    try:
        yield texts
    finally:
        logging.getLogger("rlmesh").removeHandler(handler)


def tokens_of(samples):
    return [sample.tokens.tolist() for sample in samples]


def assert_same_samples(found, expected):
    assert tokens_of(found) == tokens_of(expected)
    assert [sample.finish for sample in found] == [sample.finish for sample in expected]
    assert same_bits([s.logit_checksums for s in found], [s.logit_checksums for s in expected])
    assert same_bits([s.logprobs for s in found], [s.logprobs for s in expected])


def same_bits(first, second):
    """Whether two lists of fp32 arrays are identical, byte for byte."""
    return [a.tobytes() for a in first] == [b.tobytes() for b in second]
