"""Every setting of a run. A field's type gives its range, and its comment is its flag's help."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from tyro.conf import Suppress

from rlmesh.config.ranges import (
    AdamEpsilon,
    Betas,
    FiniteFloat,
    HeartbeatTimeout,
    IsoDate,
    NonBlankPath,
    NonBlankText,
    NonEmptyTexts,
    NonNegativeFloat,
    NonNegativeInt,
    OptionalPath,
    PositiveFiniteFloat,
    PositiveFloat,
    PositiveInt,
    Share,
    Temperature,
    TemperatureOrGreedy,
    Timeout,
    TopK,
)


@dataclass(slots=True, kw_only=True)
class ChatConfig:
    """How messages become tokens."""

    # A name from the package `renderers`. With auto or default, the chat template is used.
    renderer: str = "auto"
    # The chat template, as Jinja text. auto is the model's own, and None sends plain text.
    template: str | None = "auto"
    # Arguments for the chat template. As a flag, it is a JSON object.
    template_args: dict[str, Any] = field(default_factory=dict)
    # The date, as YYYY-MM-DD, for a template that writes one. None is the run's first day.
    date: IsoDate | None = None


@dataclass(slots=True, kw_only=True)
class ImagesConfig:
    """How a prompt's images are read."""

    # The most pixels in an image file, before the model's processor resizes it.
    max_pixels: PositiveInt = 50_000_000
    # Download the images that the data names by an http(s) URL.
    fetch_urls: bool = False
    # Arguments for the model's image processor, such as size. As a flag, it is a JSON object.
    processor_args: dict[str, Any] = field(default_factory=dict)


@dataclass(slots=True, kw_only=True)
class RolloutConfig:
    """What is sampled for each step."""

    # The number of prompts in a step.
    prompts: PositiveInt = 8
    # The number of samples of each prompt. Rewards need at least 2, to be compared.
    group_size: PositiveInt = 8
    # The most tokens that are sampled in one turn.
    max_tokens: PositiveInt = 256
    # The most turns of the model in an episode, tool calls included.
    max_turns: PositiveInt = 10
    # The most characters of a tool's result. None is what the context has room for.
    max_tool_chars: PositiveInt | None = None
    # The most tokens in a whole episode. None is 4,096 more than max_tokens, or than
    # eval.max_tokens if that is larger.
    max_context: PositiveInt | None = None
    # Texts that end a turn, besides the model's end tokens.
    stop: NonEmptyTexts = ()
    # The sampling temperature.
    temperature: Temperature = 1.0
    # Nucleus sampling. 1 keeps all tokens.
    top_p: Share = 1.0
    # Top-k sampling. 0 keeps all tokens.
    top_k: TopK = 0
    # How many versions of the weights sampling may run ahead of training, or with
    # tokens_per_version how often an episode may be cut.
    staleness: NonNegativeInt = 0
    # Partial rollouts: after every so many sampled tokens, an episode goes on under the next
    # weights. It needs staleness. None never cuts an episode.
    tokens_per_version: PositiveInt | None = None
    # How many stale episodes of a step are checked at their own version, if more than one.
    rescore: NonNegativeInt = 0
    # The time limit for one call of a reward or a tool.
    reward_timeout_s: Timeout = 30.0
    # The reward of an episode on which a reward raises, dies or runs out of time. None leaves the
    # episode out.
    reward_on_failure: FiniteFloat | None = None
    # The number of processes for rewards and tools. None is one for each core, up to 8.
    reward_workers: PositiveInt | None = None
    # The address on which chat.base_url listens. An agent in a container needs one that it can
    # reach, such as Docker's 172.17.0.1.
    endpoint_host: NonBlankText = "127.0.0.1"


@dataclass(slots=True, kw_only=True)
class EvalConfig:
    """Held-out evaluation, which runs before the first step and after the last."""

    # Also evaluate after every so many steps. 0 is never.
    every: NonNegativeInt = 0
    # The number of samples of each row.
    samples: PositiveInt = 1
    # The sampling temperature. 0 is greedy.
    temperature: TemperatureOrGreedy = 0.0
    # The least total reward that passes, for pass@k. With None, exact_match, math_answer or
    # unit_tests must give 1, or without those every reward that is no penalty.
    pass_reward: FiniteFloat | None = None
    # The most tokens that are sampled in one turn. None is rollout.max_tokens.
    max_tokens: PositiveInt | None = None
    # Evaluate only this many rows of each set, which are the same in every run. None is all.
    rows: PositiveInt | None = None
    # Also keep the checkpoint with the highest held-out reward, or else the lowest loss or KL.
    keep_best: bool = False


@dataclass(slots=True, kw_only=True)
class AlgorithmConfig:
    """The objective."""

    # The algorithm, which sets the advantage, the loss and the defaults below.
    name: Literal["grpo", "dapo", "dr_grpo", "rloo", "gspo", "cispo", "sft", "distill"] = "grpo"
    # The weight of the KL term against the reference model. With 0, RL starts no reference.
    kl: NonNegativeFloat = 0.0
    # The weight of the entropy bonus, which is subtracted from the loss.
    entropy: NonNegativeFloat = 0.0
    # Leave episodes that were cut off at a length limit out of the loss, but not the baseline.
    mask_truncated: bool = False
    # The ratio is clipped below at 1 - clip_low. None is the algorithm's default.
    clip_low: NonNegativeFloat | None = None
    # The ratio is clipped above at 1 + clip_high. None is the algorithm's default.
    clip_high: NonNegativeFloat | None = None
    # Rounds of further prompts that replace groups with equal rewards. None is the algorithm's
    # default.
    resamples: NonNegativeInt | None = None
    # The number of parts that a batch is split into, each with an optimizer step of its own.
    minibatches: PositiveInt = 1
    # The number of passes over a batch.
    epochs: PositiveInt = 1
    # A function from an rlmesh.Group to its advantages.
    advantage: Annotated[Callable[..., Any] | None, Suppress] = None
    # A function from an rlmesh.SampledTokens to a loss for each token.
    loss: Annotated[Callable[..., Any] | None, Suppress] = None


@dataclass(slots=True, kw_only=True)
class TrainerConfig:
    """The update: AdamW on fp32 master weights."""

    # The learning rate.
    lr: NonNegativeFloat = 1e-6
    # The number of steps over which the learning rate rises linearly.
    warmup_steps: NonNegativeInt = 0
    # How the learning rate falls after the warmup, towards min_lr at `steps`.
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    # The learning rate towards which a linear or cosine schedule falls.
    min_lr: NonNegativeFloat = 0.0
    # AdamW's decoupled weight decay, which spares biases and norms.
    weight_decay: NonNegativeFloat = 0.0
    # The decay rates of AdamW's first and second moments.
    betas: Betas = (0.9, 0.999)
    # The number that AdamW adds to its denominator.
    eps: AdamEpsilon = 1e-8
    # Train only LoRA adapters of this rank. 0 trains all weights.
    lora_rank: NonNegativeInt = 0
    # The adapters are scaled by lora_alpha / lora_rank. With None, they are scaled by 1.
    lora_alpha: PositiveFloat | None = None
    # The modules that get adapters, by PEFT's names such as q_proj, or all-linear. With none, they
    # are the projections of attention and of MLPs, but not of routed experts.
    lora_targets: NonEmptyTexts = ()
    # What is trained of a vision model's image side. None is the projector, or with LoRA nothing.
    vision: Literal["frozen", "projector", "all"] | None = None
    # The data-parallel size, with FSDP. The trainer has dp * tp ranks.
    dp: PositiveInt = 1
    # The tensor-parallel size: the ranks that divide the heads, the MLP and the vocabulary.
    tp: PositiveInt = 1
    # The expert-parallel size, out of the dp * tp ranks. None is the largest possible.
    ep: PositiveInt | None = None
    # Keep Adam's moments, and the published weights, in the host's memory.
    offload_optimizer: bool = False
    # The gradient is clipped to this norm.
    max_grad_norm: PositiveFloat = 1.0
    # The most tokens in a forward pass. None is 16,384, or 1,024 on a CPU, or in a resumed run
    # the value that it had.
    microbatch_tokens: PositiveInt | None = None
    # Recompute activations in the backward pass. None does so if memory is short.
    recompute: bool | None = None
    # Divide the layers' inputs, which recomputation keeps, among the tp ranks. None does so if
    # memory is still short.
    shard_activations: bool | None = None


@dataclass(slots=True, kw_only=True)
class GeneratorConfig:
    """The generator's replicas and ranks. None of these settings changes a sample."""

    # The number of replicas. Each has tp ranks, and takes whole groups.
    replicas: PositiveInt = 1
    # Lets the autoscaler grow the pool up to this many replicas.
    max_replicas: int | None = None
    # The tensor-parallel size of a replica.
    tp: PositiveInt = 1
    # The expert-parallel size, out of the tp ranks. None is the largest possible.
    ep: PositiveInt | None = None
    # The most drafted tokens that a pass verifies for a sequence. 0 turns drafts off. None follows
    # the batch and the acceptance so far.
    draft_tokens: NonNegativeInt | None = None


@dataclass(slots=True, kw_only=True)
class ReferenceConfig:
    """The frozen model that the KL term measures against, or that distillation learns from."""

    # A hub name or a folder, with the same tokenizer as `model`. None is the starting model.
    model: OptionalPath = None
    # The precision of that model's layers' matmuls. None is the run's.
    precision: Literal["bf16", "fp8"] | None = None
    # The number of replicas. Each has tp ranks, and scores whichever groups have ended.
    replicas: PositiveInt = 1
    # The tensor-parallel size.
    tp: PositiveInt = 1
    # The expert-parallel size, out of the tp ranks. None is the largest possible.
    ep: PositiveInt | None = None


@dataclass(slots=True, kw_only=True)
class ClusterConfig:
    """The hosts. Anything but this one machine needs a file system that all of them share."""

    # Where the hosts come from. local is this machine alone.
    launcher: Literal["local", "workers", "slurm", "kubernetes"] = "local"
    # The addresses at which `python -m rlmesh.worker` is listening.
    workers: tuple[str, ...] = ()
    # The number of hosts to ask Slurm or Kubernetes for.
    hosts: PositiveInt = 1
    # Arguments for Monarch's job. As a flag, it is a JSON object.
    options: dict[str, Any] = field(default_factory=dict)
    # The model of GPU, such as H100, on other hosts and for --dry-run.
    gpu: str | None = None
    # The number of GPUs in a host, wherever `gpu` applies.
    gpus_per_host: PositiveInt = 8
    # The network interface for gloo and NCCL, such as ib0. Every host must have it.
    interface: NonBlankText | None = None
    # Environment variables for every rank. As a flag, it is a JSON object.
    env: dict[str, Any] = field(default_factory=dict)
    # Use NCCL, not gloo, among ranks that share a GPU. It is slow, and is for testing.
    nccl_on_shared_gpus: bool = False


@dataclass(slots=True, kw_only=True)
class AutoscaleConfig:
    """When a pool that has `max_replicas` grows and shrinks."""

    # The most unfinished episodes for each replica. None is as many as one runs at once.
    queue: PositiveInt | None = None
    # The longest that a group may wait for a replica.
    wait_s: PositiveFloat = 10.0
    # The largest share of the KV cache that may be in use.
    cache_use: Share = 0.9
    # How long one of those three limits must be exceeded before the pool grows.
    sustain_s: NonNegativeFloat = 2.0
    # The least time after any change before the pool grows.
    cooldown_s: NonNegativeFloat = 10.0
    # How long fewer replicas must have been enough before the pool shrinks.
    idle_s: PositiveFloat = 120.0


@dataclass(slots=True, kw_only=True)
class FaultsConfig:
    """When a role's processes are replaced, and when the run gives up."""

    # How often one role is restarted with no new step between its faults.
    retries: NonNegativeInt = 3
    # A process that answers no heartbeat for this long counts as hung.
    silence_s: HeartbeatTimeout = 30.0
    # A generator or the reference that spends this long in one call counts as hung.
    call_timeout_s: Timeout = 1800.0
    # The trainer's ranks count as deadlocked if none of them advances in an update for this long.
    deadlock_s: HeartbeatTimeout = 300.0
    # How long to wait for lost hosts to return, if no layout fits on those that are left.
    host_wait_s: NonNegativeFloat = 600.0
    # Copy the trainer's state to host memory after each step, if it fits, for use after a fault.
    state_copy: bool = True


@dataclass(slots=True, kw_only=True)
class ReportConfig:
    """What is logged, and where metrics go besides the run folder."""

    # The services that get the metrics too.
    sinks: tuple[Literal["tensorboard", "wandb", "clearml"], ...] = ()
    # The project's name in Weights & Biases and ClearML.
    project: str = "rlmesh"
    # The most episodes that are logged of a step, in whole groups. None is all.
    max_logged_episodes: PositiveInt | None = None


@dataclass(slots=True, kw_only=True)
class Config:
    """A training run."""

    # A Hugging Face hub name or a folder, of a model or of a PEFT adapter.
    model: NonBlankPath
    # A Task, or a list of them. A Session needs none.
    task: Annotated[Any, Suppress] = None
    # The run's name. `register` sets it to the config function's name.
    name: NonBlankText = "run"
    # The number of steps to train.
    steps: NonNegativeInt = 100
    # The number of passes over the rows, which then sets `steps`. It may be a fraction.
    epochs: PositiveFiniteFloat | None = None
    # The seed of everything random in the run.
    seed: NonNegativeInt = 0
    # The run folder. An existing run in it is resumed. None is outputs/NAME-TIMESTAMP.
    out: OptionalPath = None
    # Resume even though rows, prompts, rewards or tools have changed.
    allow_changed_task: bool = False
    # Save a checkpoint every so many steps, and whenever training stops. 0 saves none at all.
    checkpoint_every: NonNegativeInt = 50
    # How many of the newest checkpoints are kept.
    checkpoints_kept: PositiveInt = 3
    # auto takes any accelerator that there is.
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    # The precision of the layers' matmuls, in every role.
    precision: Literal["bf16", "fp8"] = "bf16"
    # The precision of those layers' weights in the exported model/.
    export_precision: Literal["bf16", "fp8"] = "bf16"
    # The set of kernels. auto chooses it for the device.
    kernels: Literal["auto", "triton", "torch-bf16", "torch-fp32", "torch-fp64"] = "auto"
    # rlmesh's own kernel, FlexAttention, or xformers. The last is for training alone, and sets
    # exact=False.
    attention: Literal["varlen", "flex", "xformers"] = "varlen"
    # Stop at the first log-prob on which trainer and generator differ.
    exact: bool = True
    # Save each rank's profiler trace of this step in logs/.
    profile_step: PositiveInt | None = None

    chat: ChatConfig = field(default_factory=ChatConfig)
    images: ImagesConfig = field(default_factory=ImagesConfig)
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    eval: EvalConfig = field(default_factory=EvalConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    generator: GeneratorConfig = field(default_factory=GeneratorConfig)
    reference: ReferenceConfig = field(default_factory=ReferenceConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)
    autoscale: AutoscaleConfig = field(default_factory=AutoscaleConfig)
    faults: FaultsConfig = field(default_factory=FaultsConfig)
    report: ReportConfig = field(default_factory=ReportConfig)
