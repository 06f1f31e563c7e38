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
    """Give 1 if the digits in the last box are the answer, whatever separates them."""
    boxes = re.findall(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}", completion)
    return float(bool(boxes) and re.sub(r"[^0-9.-]", "", boxes[-1]) == answer)


def on_one_node(model: str) -> rlmesh.Config:
    """Return the task and the settings that the configs for a node of H100s share."""
    task = rlmesh.Task(_products(16_384, 0), boxed_number, eval_data=_products(256, 1))
    config = rlmesh.Config(model=model, task=task, steps=200)
    config.cluster.gpu = "H100"
    config.chat.template_args = {"enable_thinking": False}
    config.rollout.prompts = 32
    config.rollout.max_tokens = 1024
    config.rollout.max_context = 2048
    config.algorithm.kl = 0.01
    config.eval.every = 20
    config.report.max_logged_episodes = 64  # 8 of a step's 32 groups
    return config


@rlmesh.register
def rl_grpo_qwen3_0_6b_varlen_batch_invariant() -> rlmesh.Config:
    """Qwen3-0.6B: a trainer at DP 2 x TP 2, and four generators."""
    config = on_one_node("Qwen/Qwen3-0.6B")
    config.trainer.dp = 2
    config.trainer.tp = 2
    config.trainer.lr = 2e-6
    config.generator.replicas = 4
    return config


@rlmesh.register
def rl_grpo_qwen3_0_6b_flex_batch_invariant() -> rlmesh.Config:
    """Qwen3-0.6B with FlexAttention: a trainer at DP 2 x TP 2, and four generators."""
    config = rl_grpo_qwen3_0_6b_varlen_batch_invariant()
    config.attention = "flex"
    return config


@rlmesh.register
def rl_grpo_qwen3_4b() -> rlmesh.Config:
    """Qwen3-4B: a trainer at DP 4, two generators at TP 2, and the reference beside one of them."""
    config = on_one_node("Qwen/Qwen3-4B")
    config.trainer.dp = 4
    config.trainer.microbatch_tokens = 8192
    config.generator.replicas = 2
    config.generator.tp = 2
    config.reference.tp = 2
    return config


@rlmesh.register
def qwen3_4b_async() -> rlmesh.Config:
    """Qwen3-4B on four GPUs: a trainer at DP 2, and two generators that run a step ahead of it."""
    config = on_one_node("Qwen/Qwen3-4B")
    config.cluster.gpus_per_host = 4
    config.rollout.staleness = 1
    config.rollout.rescore = 2
    config.trainer.dp = 2
    config.trainer.microbatch_tokens = 8192
    config.generator.replicas = 2
    return config


@rlmesh.register
def qwen3_4b_async_npu() -> rlmesh.Config:
    """qwen3_4b_async on four Ascend 910Bs, with the portable kernels. It has never run on them."""
    config = qwen3_4b_async()
    config.device = "npu"
    config.cluster.gpu = "910B"
    config.trainer.microbatch_tokens = 2048
    return config


@rlmesh.register
def rl_grpo_qwen3_30b_a3b() -> rlmesh.Config:
    """Qwen3-30B-A3B: every role at TP 4, EP 4, and the optimizer in 310 GB of host memory."""
    config = on_one_node("Qwen/Qwen3-30B-A3B")
    for role in (config.trainer, config.generator, config.reference):
        role.tp = 4
        role.ep = 4
    config.trainer.microbatch_tokens = 4096
    config.trainer.offload_optimizer = True
    return config
