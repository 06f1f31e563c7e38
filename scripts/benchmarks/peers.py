"""The other systems, each on its fastest settings that do the same work."""

import time
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers

import rlmesh
from benchmarks.device import DEVICE, ON_GPU, state_bytes, timed, vllm_cache_bytes
from benchmarks.work import UNTIMED_STEPS, UNTRUNCATED, Timing, Work
from rlmesh.models.layers.latent_attention import LatentAttentionSpec
from rlmesh.models.spec import ModelSpec
from rlmesh.types import Sampling, Trajectory


class Vllm:
    """Compiled, with CUDA graphs, FlashAttention and prefix caching, its engine in a process."""

    def __init__(self, spec: ModelSpec, works: list[Work]) -> None:
        from vllm import LLM

        sizes = {work.prompts * work.samples for work in works}
        is_latent = isinstance(spec.layers[0].mixer, LatentAttentionSpec)
        self.llm = LLM(
            str(spec.folder),
            skip_tokenizer_init=True,
            quantization="fp8" if spec.fp8 else None,
            max_model_len=max(work.context for work in works),
            max_num_seqs=max(sizes),
            enable_prefix_caching=True,
            language_model_only=True,
            attention_backend="FLASH_ATTN_MLA" if is_latent else "FLASH_ATTN",
            gdn_prefill_backend="triton",  # FlashInfer's takes minutes to compile
            mamba_ssm_cache_dtype="float32",  # as Qwen3.5's published config asks
            kv_cache_memory_bytes=max(vllm_cache_bytes(spec, work) for work in works),
            gpu_memory_utilization=0.1,  # with the line above, only a check of what is free
            # The sizes that this work decodes at. The others would only slow its start.
            compilation_config={"cudagraph_capture_sizes": sorted(sizes | {max(sizes) // 2})},
        )

    def run(self, work: Work, seed: int, sampling: Sampling = UNTRUNCATED) -> Timing:
        from vllm import SamplingParams

        prompts = [{"prompt_token_ids": ids} for ids in work.token_ids(seed)]
        settings = SamplingParams(
            n=work.samples, max_tokens=work.new_tokens, ignore_eos=True,
            logprobs=0, flat_logprobs=True, detokenize=False,
            temperature=sampling.temperature, top_k=sampling.top_k, top_p=sampling.top_p,
        )  # fmt: skip
        started = time.perf_counter()
        answers = self.llm.generate(prompts, settings, use_tqdm=False)
        seconds = time.perf_counter() - started
        assert {len(s.logprobs) for answer in answers for s in answer.outputs} == {work.new_tokens}
        return Timing(seconds)


class Transformers:
    """bf16 weights and moments, SDPA, fused AdamW, and logits for the sampled tokens only.

    Experts use grouped matmuls, and recurrent layers the kernels of flash-linear-attention.
    """

    def __init__(self, spec: ModelSpec, context: int) -> None:
        if ON_GPU and state_bytes(spec):
            import fla.ops.gated_delta_rule  # noqa: F401  (transformers would do without it, slowly)

        attention = "sdpa"
        if transformers.AutoConfig.from_pretrained(spec.folder).model_type == "gpt_oss":
            attention = "flex_attention" if ON_GPU else "eager"  # SDPA has no sinks
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            spec.folder,
            dtype=torch.bfloat16,
            attn_implementation=attention,
            experts_implementation="grouped_mm" if spec.num_experts else None,
        ).to(DEVICE)
        self.optimizer = torch.optim.AdamW(self.model.train().parameters(), lr=0, fused=True)

    def run(self, work: Work, batch: list[Trajectory], at_once: int) -> Timing:
        def update() -> None:
            tokens = torch.from_numpy(np.stack([t.tokens for t in batch])).to(DEVICE)
            advantages = torch.tensor([t.advantages for t in batch], device=DEVICE)
            for ids, advantage in zip(
                tokens.split(at_once), advantages.split(at_once), strict=True
            ):
                output = self.model(ids[:, :-1], logits_to_keep=work.new_tokens, use_cache=False)
                logprobs = output.logits.log_softmax(2).gather(2, ids[:, -work.new_tokens :, None])
                (-logprobs.mean((1, 2)) * advantage / len(batch)).sum().backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()

        return timed(update)

    def most_at_once(self, work: Work, batch: list[Trajectory], at_once: int) -> int:
        """Halve `at_once` until that many sequences fit beside the gradients and moments."""
        while at_once > 1:
            try:
                self.run(work, batch[:at_once], at_once)  # which makes the moments
                self.run(work, batch[: 2 * at_once], at_once)
                break
            except torch.OutOfMemoryError:
                self.optimizer.zero_grad()
                at_once //= 2
        return at_once


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self._ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        timed(lambda: None)  # which waits for the device
        self._ends.append(time.perf_counter())

    @property
    def step_seconds(self) -> float:
        """A step's mean time, after the untimed ones."""
        return (self._ends[-1] - self._ends[UNTIMED_STEPS - 1]) / (len(self._ends) - UNTIMED_STEPS)


class TrlSft:
    """SFTTrainer on an rlmesh config, without recomputation and with its rows in their order."""

    def __init__(self, config: rlmesh.Config, dtype: str) -> None:
        """`dtype` is that of the weights and the moments. The matmuls are in bf16 either way."""
        self.config = config
        self.dtype = dtype

    def run(self) -> tuple[float, list[float]]:
        """Return a step's mean time, and the loss of every step."""
        import datasets
        import trl

        config = self.config
        settings = trl.SFTConfig(
            str(config.out), max_steps=config.steps, learning_rate=config.trainer.lr,
            lr_scheduler_type=config.trainer.schedule, weight_decay=config.trainer.weight_decay,
            per_device_train_batch_size=config.rollout.prompts, max_length=None,
            train_sampling_strategy="sequential", gradient_checkpointing=False,
            use_cpu=config.device == "cpu" or not ON_GPU, bf16=True,
            model_init_kwargs={"dtype": self.dtype}, save_strategy="no", logging_steps=1,
            report_to=[],
        )  # fmt: skip
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model)
        if config.chat.template != "auto":
            tokenizer.chat_template = config.chat.template
        clock = _Clock()
        trainer = trl.SFTTrainer(
            str(config.model),
            settings,
            train_dataset=datasets.Dataset.from_list(config.task.data),
            processing_class=tokenizer,
            callbacks=[clock],
        )
        trainer.train()
        return clock.step_seconds, [line["loss"] for line in trainer.state.log_history[:-1]]


class Trl:
    """GRPOTrainer on an rlmesh config. On a GPU vLLM is colocated, and nothing corrects its gap."""

    def __init__(self, config: rlmesh.Config, reward: Callable[..., float], at_once: int) -> None:
        self.config, self.reward, self.at_once = config, reward, at_once

    def run(self, num_steps: int) -> Timing:
        """A step's mean time, after the untimed ones."""
        clock = _Clock()
        trainer = self.trainer(num_steps + UNTIMED_STEPS, clock)
        trainer.train()
        tokens = self.sampled_tokens(trainer)[UNTIMED_STEPS:]
        return Timing(clock.step_seconds, 0, fmean(tokens))

    def sampled_tokens(self, trainer: Any) -> list[float]:
        """Those of each step that the trainer has taken."""
        num_sequences = self.config.rollout.prompts * self.config.rollout.group_size
        lines = trainer.state.log_history[:-1]
        return [line["completions/mean_length"] * num_sequences for line in lines]

    def trainer(self, num_steps: int, callback: Any, **overrides: Any) -> Any:
        import datasets
        import trl

        config, rollout = self.config, self.config.rollout
        num_sequences = rollout.prompts * rollout.group_size

        def reward(completions: list[Any], **columns: Any) -> list[float]:
            texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
            return list(
                map(self.reward, texts, *([columns["answer"]] if "answer" in columns else []))
            )

        settings = trl.GRPOConfig(
            str(config.out), max_steps=num_steps, learning_rate=config.trainer.lr,
            lr_scheduler_type="constant_with_warmup", warmup_steps=config.trainer.warmup_steps,
            temperature=rollout.temperature, beta=config.algorithm.kl, loss_type="grpo",
            num_generations=rollout.group_size, max_completion_length=rollout.max_tokens,
            per_device_train_batch_size=self.at_once,
            gradient_accumulation_steps=num_sequences // self.at_once, gradient_checkpointing=False,
            save_strategy="no", logging_steps=1, report_to=[],
            **self._device_settings() | overrides,
        )  # fmt: skip
        rows = datasets.Dataset.from_list(self._rows())
        return trl.GRPOTrainer(str(config.model), reward, settings, rows, callbacks=[callback])

    def _rows(self) -> list[dict[str, Any]]:
        rows: Any = self.config.task.data
        if (system := self.config.task.system) is None:
            return rows
        opening = {"role": "system", "content": system}
        return [r | {"prompt": [opening, {"role": "user", "content": r["prompt"]}]} for r in rows]

    def _device_settings(self) -> dict[str, Any]:
        if self.config.device == "cpu" or not ON_GPU:
            fast = any(torch.cpu.get_capabilities().get(f) for f in ("avx512_bf16", "amx_bf16"))
            dtype = "bfloat16" if fast else "float32"
            return {"use_cpu": True, "bf16": fast, "model_init_kwargs": {"dtype": dtype}}
        ends = transformers.GenerationConfig.from_pretrained(self.config.model).eos_token_id
        return {
            "model_init_kwargs": {"dtype": "bfloat16"},
            "use_vllm": True,
            "vllm_mode": "colocate",
            "vllm_gpu_memory_utilization": 0.3,
            "vllm_max_model_length": self.config.rollout.max_context,
            "vllm_importance_sampling_correction": False,
            "generation_kwargs": {"stop_token_ids": np.ravel(ends).tolist(), "detokenize": False},
        }


class TrlStep(NamedTuple):
    began: float  # by `time.time()`
    ended: float
    saved_model: Path | None
    sampled_tokens: float = 0


class TrlLearner(transformers.TrainerCallback):
    """A run of TRL that is to learn. Its weights are in fp32, as bf16 would lose small updates.

    It saves them whenever the config would evaluate, and leaves that out of its steps' times.
    """

    def __init__(self, config: rlmesh.Config, num_steps: int) -> None:
        self.config = config
        is_large = ON_GPU and torch.cuda.get_device_properties().total_memory > 120e9
        at_once = min(64 if is_large else 32, config.rollout.prompts * config.rollout.group_size)
        self.trl = Trl(config, config.task.reward, at_once)
        self.trainer = self.trl.trainer(
            num_steps,
            self,
            seed=config.seed,
            model_init_kwargs={"dtype": "float32"},
            vllm_gpu_memory_utilization=0.18 if is_large else 0.3,
            pad_to_multiple_of=64,  # with its default on an H100, 128, GSM8K's rows are 25% wider
        )
        self.steps: list[TrlStep] = []
        self.began = 0.0

    def train(self) -> list[TrlStep]:
        self.began = time.time()
        self.trainer.train()
        pairs = zip(self.steps, self.trl.sampled_tokens(self.trainer), strict=True)
        return [step._replace(sampled_tokens=tokens) for step, tokens in pairs]

    def on_train_begin(self, *args: Any, lr_scheduler: Any, **kwargs: Any) -> None:
        lr_scheduler.step()  # its warm-up begins with a rate of 0, a step behind rlmesh's

    def on_step_end(self, args: Any, state: Any, *others: Any, **kwargs: Any) -> None:
        timed(lambda: None)  # which waits for the device
        ended = time.time()
        every = self.config.eval.every
        folder = None
        if every and state.global_step % every == 0:
            folder = Path(str(self.config.out), f"step-{state.global_step}")
            self.trainer.save_model(str(folder))
        self.steps.append(TrlStep(self.began, ended, folder))
        self.began = time.time()
