"""The configs that ship with rlmesh. Importing this registers them."""

from .competition_math import dapo_qwen3_8b, dapo_qwen3_30b_a3b
from .errands import shopping
from .families import rl_grpo_gpt_oss_20b, rl_grpo_qwen3_5_9b, rl_grpo_qwen3_5_35b_a3b
from .fields import distill_smollm2, quickstart
from .gyms import reasoning_gym_mix, textarena_guessing
from .products import calculator
from .qwen3 import (
    qwen3_4b_async,
    qwen3_4b_async_npu,
    rl_grpo_qwen3_0_6b_flex_batch_invariant,
    rl_grpo_qwen3_0_6b_varlen_batch_invariant,
    rl_grpo_qwen3_4b,
    rl_grpo_qwen3_30b_a3b,
)
from .reviews import judged_reviews
from .shapes import qwen3_vl_4b, smolvlm_shapes
from .sorting import alphabet_sort
from .tags import tags_rl, tags_sft
from .word_problems import dapo_math, gsm8k, gsm8k_small

__all__ = [
    "alphabet_sort",
    "calculator",
    "dapo_math",
    "dapo_qwen3_8b",
    "dapo_qwen3_30b_a3b",
    "distill_smollm2",
    "gsm8k",
    "gsm8k_small",
    "judged_reviews",
    "quickstart",
    "qwen3_4b_async",
    "qwen3_4b_async_npu",
    "qwen3_vl_4b",
    "reasoning_gym_mix",
    "rl_grpo_gpt_oss_20b",
    "rl_grpo_qwen3_0_6b_flex_batch_invariant",
    "rl_grpo_qwen3_0_6b_varlen_batch_invariant",
    "rl_grpo_qwen3_4b",
    "rl_grpo_qwen3_5_9b",
    "rl_grpo_qwen3_5_35b_a3b",
    "rl_grpo_qwen3_30b_a3b",
    "shopping",
    "smolvlm_shapes",
    "tags_rl",
    "tags_sft",
    "textarena_guessing",
]
