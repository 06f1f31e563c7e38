"""Every setting of a run. A field's comment is its flag's help."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Suppress


@dataclass(slots=True, kw_only=True)
class ChatConfig:
    """How messages become tokens."""

    renderer: str = "auto"  # a name from `renderers`; auto and default use the template
    template: str | None = "auto"  # Jinja text; auto is the model's own, None sends plain text
    template_args: dict[str, Any] = field(default_factory=dict)  # as a flag, a JSON object
    date: str | None = None  # YYYY-MM-DD, for a template that writes one; None is the first day


@dataclass(slots=True, kw_only=True)
class ImagesConfig:
    """How a prompt's pictures are read."""

    max_pixels: int = 50_000_000  # of a file, before the model's processor resizes it
    fetch_urls: bool = False  # download those that the data names by an http(s) URL
    processor_args: dict[str, Any] = field(default_factory=dict)  # such as size; as a flag, JSON


@dataclass(slots=True, kw_only=True)
class RolloutConfig:
    """What is sampled for each step."""

    prompts: int = 8  # rows drawn in a step
    group_size: int = 8  # samples of each
    max_tokens: int = 256  # sampled in a turn, at most
    max_turns: int = 10  # of the model in an episode, tool calls included
    max_tool_chars: int | None = None  # of a tool's result; None is what the context has room for
    max_context: int | None = None  # of a whole episode; None is max_tokens + 4,096
    stop: tuple[str, ...] = ()  # texts that end a turn, besides the model's end tokens
    temperature: float = 1.0
    top_p: float = 1.0  # 1 keeps all tokens
    top_k: int = 0  # 0 keeps all tokens
    staleness: int = 0  # how many versions of the weights sampling may run ahead of training
    rescore: int = 0  # stale episodes a step that are checked at their own version, if above 1
    reward_timeout_s: float = 30.0  # for one call of a reward or a tool
    reward_workers: int | None = None  # processes for those calls; None is one a core, up to 8


@dataclass(slots=True, kw_only=True)
class EvalConfig:
    """Held-out evaluation, which runs before the first step and after the last."""

    every: int = 0  # also after every so many steps; 0 is never
    samples: int = 1  # of each row
    temperature: float = 0.0  # 0 is greedy
    # The least total reward that passes, for pass@k. With None, exact_match or math_answer must
    # give 1, or without those every reward that is no penalty.
    pass_reward: float | None = None


@dataclass(slots=True, kw_only=True)
class AlgorithmConfig:
    """The objective."""

    name: Literal["grpo", "dapo", "dr_grpo", "rloo", "gspo", "cispo"] = "grpo"
    kl: float = 0.0  # weight of the KL term against the starting model; 0 starts no reference
    clip_low: float | None = None  # the ratio's range is 1 - clip_low to 1 + clip_high
    clip_high: float | None = None  # None, here and below, is the algorithm's own
    resamples: int | None = None  # rounds of further prompts, to replace groups with equal rewards
    minibatches: int = 1  # parts of a batch, each with an update of its own
    epochs: int = 1  # passes over a batch
    advantage: Annotated[Callable[..., Any] | None, Suppress] = None  # of an rlmesh.Group
    loss: Annotated[Callable[..., Any] | None, Suppress] = None  # of an rlmesh.SampledTokens


@dataclass(slots=True, kw_only=True)
class TrainerConfig:
    """The update: AdamW on fp32 master weights."""

    lr: float = 1e-6
    warmup_steps: int = 0  # over which the learning rate rises evenly
    schedule: Literal["constant", "linear", "cosine"] = (
        "constant"  # from there towards 0 at `steps`
    )
    lora_rank: int = 0  # train only adapters of this rank; 0 trains all weights
    lora_alpha: float | None = None  # they are scaled by lora_alpha / lora_rank; None is 1
    # What learns of a vision model's image side. None is the projector, or with LoRA nothing.
    vision: Literal["frozen", "projector", "all"] | None = None
    dp: int = 1  # data-parallel shares of the batch, with FSDP; there are dp * tp ranks
    tp: int = 1  # ranks that divide heads, MLP and vocabulary
    ep: int | None = None  # of those dp * tp ranks, how many divide the experts; None is the most
    offload_optimizer: bool = False  # keep Adam's moments, and the published weights, on the host
    max_grad_norm: float = 1.0  # a longer gradient is scaled down to this
    microbatch_tokens: int | None = None  # in a forward pass; None is 16,384, or 1,024 on a CPU
    recompute: bool | None = None  # redo activations in the backward pass; None if memory is short


@dataclass(slots=True, kw_only=True)
class GeneratorConfig:
    """The sampler's ranks. No layout changes a sample."""

    replicas: int = 1  # each has tp ranks, and takes whole groups
    max_replicas: int | None = None  # lets the autoscaler grow the pool up to this
    tp: int = 1
    ep: int | None = None


@dataclass(slots=True, kw_only=True)
class ReferenceConfig:
    """The ranks of the frozen model that the KL term measures against."""

    tp: int = 1
    ep: int | None = None


@dataclass(slots=True, kw_only=True)
class ClusterConfig:
    """The hosts. Anything but this one machine needs a file system that all of them share."""

    launcher: Literal["local", "workers", "slurm", "kubernetes"] = "local"
    workers: tuple[str, ...] = ()  # addresses at which `python -m rlmesh.worker` is listening
    hosts: int = 1  # to ask Slurm or Kubernetes for
    options: dict[str, Any] = field(default_factory=dict)  # for Monarch's job; as a flag, JSON
    gpu: str | None = None  # the card, such as H100, on other hosts and for --dry-run
    gpus_per_host: int = 8  # where `gpu` applies


@dataclass(slots=True, kw_only=True)
class AutoscaleConfig:
    """When a pool that has `max_replicas` grows and shrinks."""

    queue: int | None = None  # episodes for each replica; None is as many as one runs at once
    wait_s: float = 10.0  # for which a group may wait for a replica
    cache_use: float = 0.9  # the share of the KV cache that may be in use
    sustain_s: float = 2.0  # for which one of those must be exceeded
    cooldown_s: float = 10.0  # between a change and growing
    idle_s: float = 120.0  # for which fewer replicas must have been enough


@dataclass(slots=True, kw_only=True)
class FaultsConfig:
    """When a role's processes are replaced, and when the run gives up."""

    retries: int = 3  # of one role, with no new step between its faults
    silence_s: float = 30.0  # after which a process that answers no heartbeat is hung
    call_timeout_s: float = 1800.0  # after which a generator or the reference is hung in one call


@dataclass(slots=True, kw_only=True)
class ReportConfig:
    """What is logged, and where metrics go besides the run folder."""

    sinks: tuple[Literal["tensorboard", "wandb", "clearml"], ...] = ()
    project: str = "rlmesh"  # in Weights & Biases and ClearML
    max_logged_episodes: int | None = None  # of a step, in whole groups; None is all


@dataclass(slots=True, kw_only=True)
class Config:
    """A training run."""

    model: str | Path  # a Hugging Face hub name, or a folder
    task: Annotated[Any, Suppress] = None  # a Task, or a list of them; a Session needs none
    name: str = "run"  # `register` sets it to the config function's name
    steps: int = 100
    seed: int = 0
    out: str | Path | None = None  # the run folder, which resumes; None is outputs/NAME-TIMESTAMP
    allow_changed_task: bool = False  # resume although rows, prompts, rewards or tools have changed
    checkpoint_every: int = 50  # steps, and whenever training stops; 0 writes none at all
    checkpoints_kept: int = 3
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"  # auto takes any accelerator there is
    precision: Literal["bf16", "fp8"] = "bf16"  # of the layers' matmuls, in every role
    export_precision: Literal["bf16", "fp8"] = "bf16"  # of those weights in model/
    kernels: Literal["auto", "triton", "torch-bf16", "torch-fp32", "torch-fp64"] = "auto"
    # rlmesh's own kernel, FlexAttention, or xformers' for training alone, which sets exact=False.
    attention: Literal["varlen", "flex", "xformers"] = "varlen"
    exact: bool = True  # stop at the first log-prob on which trainer and generator differ
    profile_step: int | None = None  # save each rank's profiler trace of this step in logs/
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
