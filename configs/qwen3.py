"""Qwen3 on one node of eight H100s, learning long multiplication."""

import random
import re

import rlmesh


def _products(count: int, seed: int) -> list[dict[str, str]]:
    rng = random.Random(seed)
    pairs = [(rng.randrange(1000, 100_000), rng.randrange(1000, 100_000)) for _ in range(count)]
    prompt = "What is {} * {}? Work it out, and put the result in \\boxed{{}}."
    return [{"prompt": prompt.format(a, b), "answer": str(a * b)} for a, b in pairs]


def boxed_number(completion: str, answer: str) -> float:
    """Whether the digits in the last box are the answer, whatever separates them."""
    boxes = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", completion)
    return float(bool(boxes) and re.sub(r"[^0-9.-]", "", boxes[-1]) == answer)


def _on_one_node(model: str) -> rlmesh.Config:
    task = rlmesh.Task(_products(16_384, 0), boxed_number, eval_data=_products(256, 1))
    config = rlmesh.Config(model=model, task=task, steps=200)
    config.cluster.gpu = "H100"
    config.chat.template_args = {"enable_thinking": False}
    config.rollout.prompts, config.rollout.max_tokens, config.rollout.max_context = 32, 1024, 2048
    config.algorithm.kl = 0.01
    config.eval.every = 20
    return config


@rlmesh.register
def rl_grpo_qwen3_0_6b_varlen_batch_invariant() -> rlmesh.Config:
    """Qwen3-0.6B: a trainer at DP 2 x TP 2, and four generators."""
    config = _on_one_node("Qwen/Qwen3-0.6B")
    config.trainer.dp, config.trainer.tp, config.trainer.lr = 2, 2, 2e-6
    config.generator.replicas = 4
    return config


@rlmesh.register
def rl_grpo_qwen3_0_6b_flex_batch_invariant() -> rlmesh.Config:
    """The same with FlexAttention."""
    config = rl_grpo_qwen3_0_6b_varlen_batch_invariant()
    config.attention = "flex"
    return config


@rlmesh.register
def rl_grpo_qwen3_4b() -> rlmesh.Config:
    """Qwen3-4B: a trainer at DP 4, two generators at TP 2, and the reference beside one of them."""
    config = _on_one_node("Qwen/Qwen3-4B")
    config.trainer.dp, config.trainer.microbatch_tokens = 4, 8192
    config.generator.replicas, config.generator.tp, config.reference.tp = 2, 2, 2
    return config


@rlmesh.register
def qwen3_4b_async() -> rlmesh.Config:
    """Qwen3-4B on four GPUs: a trainer at DP 2, and two generators that run a step ahead of it."""
    config = _on_one_node("Qwen/Qwen3-4B")
    config.cluster.gpus_per_host, config.rollout.staleness, config.rollout.rescore = 4, 1, 2
    config.trainer.dp, config.trainer.microbatch_tokens = 2, 8192
    config.generator.replicas = 2
    return config


@rlmesh.register
def qwen3_4b_async_npu() -> rlmesh.Config:
    """The same on four of Ascend's 910B, with the portable kernels. It has never run on them."""
    config = qwen3_4b_async()
    config.device, config.cluster.gpu, config.trainer.microbatch_tokens = "npu", "910B", 2048
    return config


@rlmesh.register
def rl_grpo_qwen3_30b_a3b() -> rlmesh.Config:
    """Qwen3-30B-A3B: every role at TP 4, EP 4, and the optimizer in 310 GB of host memory."""
    config = _on_one_node("Qwen/Qwen3-30B-A3B")
    for role in (config.trainer, config.generator, config.reference):
        role.tp = role.ep = 4
    config.trainer.microbatch_tokens, config.trainer.offload_optimizer = 4096, True
    return config
