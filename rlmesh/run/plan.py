"""Plan a run: resolve its config, and check all that can be known before a mesh starts."""

import logging
from dataclasses import dataclass, replace
from datetime import date
from itertools import chain, islice
from math import ceil
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from rlmesh.algorithms.algorithm import Algorithm
from rlmesh.chat.format import ChatFormat
from rlmesh.config.schema import Config
from rlmesh.config.task import EvalData
from rlmesh.config.validation import tasks_of, uses_reference, validated
from rlmesh.errors import ConfigError
from rlmesh.kernels import devices, xformers
from rlmesh.kernels.registry import KERNELS
from rlmesh.mesh.hosts import check_cluster
from rlmesh.models.batch_invariance import check_batch_invariance, require_exactness
from rlmesh.models.hf.export import ExportOptions
from rlmesh.parallel.sharding import Ranks
from rlmesh.placement.hardware import find_hardware
from rlmesh.placement.kernel_choice import matmul_shapes
from rlmesh.placement.placement import Placement
from rlmesh.placement.planner import Planner
from rlmesh.placement.roles import RoleKind
from rlmesh.placement.sizing import check_fits, generator_limits, plan_placement
from rlmesh.report.sinks import check_sinks
from rlmesh.rollout.datasets import DatasetBuilder
from rlmesh.rollout.endpoint.server import listen
from rlmesh.rollout.epochs import steps_for_epochs
from rlmesh.rollout.images import ImageLoader
from rlmesh.rollout.judges import Judges
from rlmesh.rollout.prompts import PromptDataset
from rlmesh.rollout.split import Split, open_held_out
from rlmesh.run.lifetime import has_open_meshes
from rlmesh.run.policy_spec import (
    check_fp8_export,
    max_context_of,
    open_policy,
    with_context,
    with_lora_and_precision,
    with_weights,
)
from rlmesh.run.teacher import check_images, fetch_teacher, open_teacher
from rlmesh.store.folder import check_out, recorded_config, resumed_microbatch_tokens
from rlmesh.store.requeue import folder_in_job

logger = logging.getLogger(__name__)

_MEASURED_PROMPTS = 64  # of each task, whose mean length the KV cache is sized for
_SESSION_PROMPT_TOKENS = 512  # that the cache is sized for where there are no rows to measure


@dataclass(frozen=True)
class Plan:
    """All that is needed to start a run's meshes and to feed them prompts."""

    config: Config  # with every "auto" and default size resolved
    chat: ChatFormat
    train: list[PromptDataset]  # for each task
    held_out: list[PromptDataset]  # for each of their sets, in the tasks' order
    placement: Placement  # at the start
    planner: Planner  # for later ones
    judges: Judges
    datasets: DatasetBuilder  # for rows that come later

    def other_held_out(self, task_index: int, data: EvalData) -> list[PromptDataset]:
        """Return `data` as if it were that task's `eval_data`, with the task's present rewards."""
        own = [dataset for dataset in self.held_out if dataset.task_index == task_index]
        task = replace((own or [self.train[task_index]])[0].split.task, eval_data=data)
        splits = open_held_out(task, "task", self.config.algorithm.name == "sft", "data")
        return [self.datasets.build(split, task_index, held_out=True) for split in splits]

    def export_options(self, step: int) -> ExportOptions:
        """Return how the weights after `step` are to be written as a Hugging Face folder."""
        return export_options(self.config, self.chat, step)


def export_options(config: Config, chat: ChatFormat, step: int) -> ExportOptions:
    template = config.chat.template
    return ExportOptions(
        chat_template=None if template == "auto" else template,
        in_fp8=config.export_precision == "fp8",
        step=step,
        end_tokens=chat.end_tokens,
    )


def make_plan(config: Config, dry_run: bool = False) -> Plan:
    """Return the plan of a run, or raise ConfigError. The cheap checks come first.

    A dry run needs no weights, and plans for the GPU that `cluster.gpu` names.
    """
    config = validated(config)
    if config.out is None and not dry_run:
        config.out = folder_in_job(config)
    check_out(config.out)
    check_sinks(config.report.sinks)
    config.chat.date = config.chat.date or _start_date(config.out)
    if config.trainer.microbatch_tokens is None:
        config.trainer.microbatch_tokens = resumed_microbatch_tokens(config.out)
    return _plan(config, uses_reference(config.algorithm), dry_run)


def make_session_plan(config: Config, with_reference: bool) -> Plan:
    """Return the plan of a session, which has only meshes. Any task of the config is ignored."""
    config = validated(config, with_task=False)
    config.chat.date = config.chat.date or date.today().isoformat()
    is_implied = uses_reference(config.algorithm) or config.reference.model is not None
    return _plan(config, with_reference or is_implied, dry_run=False)


def make_evaluation_plan(config: Config, dry_run: bool = False) -> Plan:
    """Return a plan with only generators and judges, and only the held-out rows."""
    config = validated(config, trains=False)
    # A run's model/ gets the prompts of that run.
    model = Path(config.model).expanduser()
    run_folder = model.resolve().parent if model.is_dir() else None
    config.chat.date = config.chat.date or _start_date(run_folder)
    return _plan(config, with_reference=False, dry_run=dry_run, trains=False)


def _plan(config: Config, with_reference: bool, dry_run: bool, trains: bool = True) -> Plan:
    hardware = find_hardware(config, prefer_named_gpu=dry_run)
    check_cluster(config.cluster, hardware.hosts)
    if any(task.episode for task in tasks_of(config)):
        listen(config.rollout.endpoint_host).close()
    if trains:
        Algorithm.of(config.algorithm).check_loss(with_reference)
    train_splits, held_out_splits = _open_splits(config, trains)
    is_sft_run = config.algorithm.name == "sft" and bool(train_splits)
    with_generator = not is_sft_run or any(split.rewards for _, split in held_out_splits)
    chat, spec = open_policy(config)
    splits = [*train_splits.values(), *(split for _, split in held_out_splits)]
    if chat.uses_own_tool_protocol and any(split.tools.schemas for split in splits):
        logger.info(
            "The chat template has no tools, so the prompts explain them and <tool_call> tags."
        )
    image_loader = ImageLoader(spec.folder, config.images) if spec.vision else None
    teacher = open_teacher(config, chat.tokenizer, spec, hardware) if with_reference else None
    config.rollout.max_context = max_context_of(config, spec, teacher, with_generator)
    spec = with_context(spec, config.rollout.max_context)
    teacher = teacher and teacher.for_context(config.rollout.max_context)
    datasets = DatasetBuilder(config, chat, image_loader, spec.text_side_of)
    train = [datasets.build(split, n, held_out=False) for n, split in train_splits.items()]
    held_out = [datasets.build(split, n, held_out=True) for n, split in held_out_splits]
    if train and config.epochs is not None:
        config.steps = steps_for_epochs(train, config.epochs, config.rollout.prompts)
        logger.info(f"epochs={config.epochs:g} sets steps={config.steps}.")
    if teacher and image_loader and any(dataset.num_images for dataset in (*train, *held_out)):
        check_images(config, teacher, image_loader)
    prompt_tokens = _typical_prompt_tokens(train or held_out)
    spec = with_lora_and_precision(spec, config)
    if teacher and spec.adapter_folder and teacher.adapter_folder == spec.adapter_folder:
        # A teacher's adapters are merged, which rounds. The student as its own must not differ.
        teacher = replace(spec, fp8=teacher.fp8)
    if trains and config.export_precision == "fp8":
        check_fp8_export(spec)
    all_splits = [dataset.split for dataset in (*train, *held_out)]
    sized = config if trains else _with_evaluation_as_batch(config, held_out, hardware.device)
    judges = Judges(all_splits, sized, hardware, prompt_tokens + sized.rollout.max_tokens)
    starts: dict[RoleKind, bool] = {
        "trainer": trains,
        "generator": with_generator,
        "reference": with_reference,
    }
    kinds = {kind for kind in starts if starts[kind]}
    placement = plan_placement(sized, spec, hardware, prompt_tokens, judges.models, kinds, teacher)
    for warning in placement.warnings():
        logger.warning(warning)
    if config.reference.replicas > 1 and trains and not with_reference:
        logger.warning("reference.replicas has no effect, as this run has no reference")
    if not dry_run:
        _check_fits(placement)
        _check_device(placement, config)
        spec = with_weights(spec, config)
        judges.fetch_weights()
        teacher = teacher and fetch_teacher(config, teacher)
        placement = replace(placement, spec=spec, judges=judges.models, teacher=teacher)
    resolved: dict[str, Any] = {
        "device": hardware.device,
        "kernels": placement.kernels,
        "trainer": placement.trainer,
    }
    # The two settings that may change bits are fixed. What free memory decides is left open.
    trainer = replace(sized.trainer, microbatch_tokens=placement.trainer.microbatch_tokens)
    fixed = replace(sized, kernels=resolved["kernels"], trainer=trainer)
    planner = Planner(fixed, spec, hardware, prompt_tokens, judges.models, kinds, teacher)
    config = replace(config, **resolved)
    return Plan(config, chat, train, held_out, placement, planner, judges, datasets)


def _open_splits(config: Config, trains: bool) -> tuple[dict[int, Split], list[tuple[int, Split]]]:
    """Return the training rows, if it `trains`, and the held-out sets, by their tasks' indices."""
    tasks = tasks_of(config)
    with_answers = config.algorithm.name == "sft"
    train = {}
    held_out = []
    for index, task in enumerate(tasks):
        field = f"task[{index}]" if len(tasks) > 1 else "task"
        if trains and task.data is None:
            raise ConfigError(f"{field}.data is None, which only python -m rlmesh.eval allows")
        if trains:
            train[index] = Split.open(task, field, held_out=False, with_answers=with_answers)
        if task.eval_data is not None:
            splits = open_held_out(task, field, with_answers, f"{field}.eval_data")
            held_out += [(index, split) for split in splits]
        elif task.eval_reward is not None:
            raise ConfigError(f"{field}.eval_reward needs {field}.eval_data")
        elif with_answers and task.reward is not None:
            logger.warning(f"{field}.reward is not used: with SFT it scores only {field}.eval_data")
    if not trains and not held_out:
        raise ConfigError("there is nothing to evaluate: the task has no eval_data")
    for name in ("every", "keep_best"):
        if tasks and getattr(config.eval, name) and not held_out:
            raise ConfigError(f"eval.{name} needs task.eval_data")
    return train, held_out


def _with_evaluation_as_batch(config: Config, held_out: list[PromptDataset], device: str) -> Config:
    """Return the config for whose step the caches are to be sized, if all it does is evaluate."""
    settings = config.eval
    num_rows = sum(min(one.num_rows, settings.rows or one.num_rows) for one in held_out)
    max_running = generator_limits(device, 1).max_sequences * config.generator.replicas
    rollout = replace(
        config.rollout,
        prompts=min(num_rows, ceil(max_running / settings.samples)),
        group_size=settings.samples,
        max_tokens=settings.max_tokens or config.rollout.max_tokens,
    )
    return replace(config, rollout=rollout)


def _typical_prompt_tokens(datasets: list[PromptDataset]) -> int:
    """Return the mean length of the tasks' first prompts, or a guess if there is no task."""
    measured = (islice(dataset.in_order(), _MEASURED_PROMPTS) for dataset in datasets)
    lengths = [len(prompt.tokens) for prompt in chain(*measured)]
    return round(mean(lengths)) if lengths else _SESSION_PROMPT_TOKENS


def _start_date(run_folder: str | Path | None) -> str:
    """Return the date on which the run began, so that its prompts never change at midnight."""
    return recorded_config(run_folder).get("chat", {}).get("date") or date.today().isoformat()


def _check_fits(placement: Placement) -> None:
    try:
        check_fits(placement)
    except ConfigError as error:
        if not has_open_meshes():
            raise
        raise ConfigError(
            f"{error}. An earlier experiment or session of this process still holds its memory, "
            "which its close() would free"
        ) from None


def _check_device(placement: Placement, config: Config) -> None:
    """Check that the chosen kernels are installed, and are batch-invariant on this accelerator.

    Only the portable kernels are tried, as they rely on the accelerator's own libraries. Other
    hosts cannot be tried from here. There, as everywhere, each step's log-prob gap is the check.
    """
    hardware = placement.hardware
    kernels = KERNELS[placement.kernels]
    if config.attention == "xformers":
        xformers.check_installed()
    if hardware.device == "cpu" or kernels.fused or config.cluster.launcher != "local":
        return
    for spec in filter(None, (placement.spec, placement.teacher)):
        roles = (role for role in placement.roles if placement.for_role(role).spec is spec)
        shapes = matmul_shapes(spec, (Ranks.of(role.sharding, 0, spec) for role in roles))
        problems = check_batch_invariance(
            kernels, shapes, devices.claim(0), spec.attention_shapes, spec.kernel_checks
        )
        require_exactness(problems, hardware.name, config.exact)
    torch.accelerator.empty_cache()
