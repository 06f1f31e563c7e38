"""Resolve a config's model into the spec of the policy that its roles build."""

import logging
from dataclasses import replace
from pathlib import Path

from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError
from rlmesh.kernels.quantize import BLOCK
from rlmesh.kernels.registry import KERNELS
from rlmesh.models.decoder import Decoder
from rlmesh.models.hf.tokenizer import open_model
from rlmesh.models.hf.weights import fetch_weights
from rlmesh.models.spec import ModelSpec
from rlmesh.run.adapters import with_lora

logger = logging.getLogger(__name__)

_DEFAULT_PROMPT_TOKENS = 4096  # the room for a prompt where `rollout.max_context` is not set


def open_policy(config: Config) -> tuple[ChatFormat, ModelSpec]:
    """Return the model's chat format, and its spec with the vision settings. No weight is read."""
    tokenizer, spec = open_model(config.model)
    spec = _with_vision(spec, config)
    return ChatFormat(tokenizer, config.chat, spec.folder, bool(spec.vision)), spec


def with_lora_and_precision(spec: ModelSpec, config: Config) -> ModelSpec:
    return replace(with_lora(spec, config.trainer, config.seed), fp8=config.precision == "fp8")


def with_weights(spec: ModelSpec, config: Config) -> ModelSpec:
    """Fetch the policy's weights, check them, and return the spec with their fingerprint."""
    base = spec.adapter_folder.base_model if spec.adapter_folder else config.model
    hub_name = None if Path(base).expanduser().is_dir() else str(base)
    return fetch_weights(replace(spec, hub_name=hub_name), base)


def with_context(spec: ModelSpec, max_context: int) -> ModelSpec:
    """Return the spec with the one LongRoPE table that the run uses, if the model has two."""
    chosen = spec.for_context(max_context)
    if spec.long_context is not None and chosen.is_long_context:
        threshold = spec.long_context.threshold
        logger.warning(
            f"rollout.max_context={max_context} is past {threshold}, so every sequence uses "
            "LongRoPE's long table. transformers will use the short one for a sequence of up to "
            f"{threshold} tokens. If no episode is longer, set rollout.max_context={threshold}."
        )
    return chosen


def max_context_of(
    config: Config, spec: ModelSpec, teacher: ModelSpec | None, with_generator: bool
) -> int:
    """Return `rollout.max_context` or its default, checked against the models and `max_tokens`."""
    limit = spec.max_positions
    model = "the model"
    if teacher is not None and teacher.max_positions < limit:
        limit = teacher.max_positions
        model = "reference.model"
    field = "rollout.max_tokens"
    max_tokens = config.rollout.max_tokens
    if config.eval.max_tokens is not None and config.eval.max_tokens > max_tokens:
        field = "eval.max_tokens"
        max_tokens = config.eval.max_tokens
    max_context = config.rollout.max_context or min(max_tokens + _DEFAULT_PROMPT_TOKENS, limit)
    if max_context > limit:
        raise ConfigError(f"rollout.max_context={max_context} is past {model}'s {limit} positions")
    if with_generator and max_tokens >= max_context:
        raise ConfigError(
            f"{field}={max_tokens} leaves no room for a prompt in a context of "
            f"{max_context}; lower it, or raise rollout.max_context ({model} takes {limit})"
        )
    return max_context


def _with_vision(spec: ModelSpec, config: Config) -> ModelSpec:
    """Resolve `trainer.vision` in the config, and return the spec with the vision settings."""
    trainer = config.trainer
    args = config.images.processor_args
    if spec.vision is None:
        if (trainer.vision or args) and spec.text_side_of:
            raise ConfigError(
                f"rlmesh runs only the text side of {spec.text_side_of}; drop trainer.vision and "
                "images.processor_args"
            )
        if trainer.vision or args:
            raise ConfigError("trainer.vision and images.processor_args need a vision model")
        return spec
    trainer.vision = trainer.vision or ("frozen" if trainer.lora_rank else "projector")
    return replace(spec, vision=replace(spec.vision, trains=trainer.vision, processor_args=args))


def check_fp8_export(spec: ModelSpec) -> None:
    """Refuse or warn of an export in FP8 that transformers could not load."""
    for block in spec.blocks:
        block.check_fp8_export()
    modules = Decoder(replace(spec, fp8=True), KERNELS["torch-fp32"]).fp8_modules()
    sizes = [size for module in modules for size in module.stored_sizes()]
    if partial := [size for size in sizes if size > BLOCK and size % BLOCK]:
        logger.warning(
            f"transformers cannot load this FP8 export on a CPU, as {partial[0]} is no multiple of "
            f"{BLOCK}; for that, run again with the same out and export_precision='bf16'"
        )
