"""Qwen3.5 and gpt-oss on one node of eight H100s, with the task of the Qwen3 configs."""

import rlmesh

from .qwen3 import on_one_node


@rlmesh.register
def rl_grpo_qwen3_5_9b() -> rlmesh.Config:
    """Qwen3.5-9B: a trainer at DP 4, and four generators."""
    config = on_one_node("Qwen/Qwen3.5-9B")
    config.trainer.dp = 4
    config.trainer.microbatch_tokens = 8192
    config.generator.replicas = 4
    return config


@rlmesh.register
def rl_grpo_qwen3_5_35b_a3b() -> rlmesh.Config:
    """Qwen3.5-35B-A3B: both roles on all GPUs, and the optimizer in 350 GB of host memory."""
    config = on_one_node("Qwen/Qwen3.5-35B-A3B")
    config.trainer.dp = 2
    config.trainer.tp = 4
    config.trainer.microbatch_tokens = 4096
    config.trainer.offload_optimizer = True
    config.generator.tp = 8
    config.algorithm.kl = 0  # a reference would leave no room for the generator's cache
    return config


@rlmesh.register
def rl_grpo_gpt_oss_20b() -> rlmesh.Config:
    """gpt-oss-20b in bf16: every role on four GPUs, and the optimizer in 210 GB of host memory."""
    config = on_one_node("openai/gpt-oss-20b")
    config.chat.template_args = {"reasoning_effort": "low"}
    config.trainer.dp = 4
    config.trainer.microbatch_tokens = 4096
    config.trainer.offload_optimizer = True
    config.generator.replicas = 2
    config.generator.tp = 2
    config.reference.tp = 4
    return config
