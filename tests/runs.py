"""Configs for whole runs on a small random model, which the tests also give to the command line."""

import asyncio
import contextlib
import os
import string
import time
from pathlib import Path

import psutil

import rlmesh
from scripts.driver import Driver, lines, result


def share_of_letters(completion):
    return sum(char.isascii() and char.isalpha() for char in completion) / 6


def letters():
    rows = [{"prompt": f"Say {number}"} for number in range(5)] + [{"prompt": "long " * 30}]
    task = rlmesh.Task(rows, share_of_letters, eval_data=rows[:3])
    config = rlmesh.Config(model=os.environ["TEST_MODEL"], task=task, steps=3)
    config.rollout.prompts, config.rollout.max_tokens, config.rollout.max_context = 3, 6, 64
    config.rollout.temperature, config.rollout.top_p, config.rollout.top_k = 0.6, 0.9, 20
    config.algorithm.kl, config.trainer.lr = 0.01, 1e-2
    return config


def start(out, *flags, config="letters", prefix=()):
    return Driver(f"{__file__}:{config}", out, *flags, prefix=prefix)


def end(run):
    """Interrupt a run, which then saves its last step."""
    run.process.terminate()
    assert run.finish() == 130, run.output
    assert "Traceback" not in run.output, run.output[run.output.find("Traceback") :]


def assert_like_one_rank(out, *flags):
    """Compare a run of `endless` with an unbroken one, once both have trained one more step."""
    flags = ["--steps", lines(out / "metrics.jsonl")[-1]["step"] + 1, *flags]
    unbroken = out.with_name("unbroken")
    for folder in (out, unbroken):
        with start(folder, *flags, config="endless") as run:
            assert run.finish() == 0, run.output
    found, expected = result(out), result(unbroken)
    assert [part for part in expected if found[part] != expected[part]] == []


def without_fork_servers(processes):
    """A server lasts as long as its driver. A rank has its command line, but prints to a log."""
    return [
        process
        for process in processes
        if "rlmesh.mesh.forking.server" not in process.cmdline()
        or Path(f"/proc/{process.pid}/fd/1").readlink() != Path(os.devnull)
    ]


def assert_gone(processes):
    """A zombie counts as gone, as a container may have nobody to collect an orphan."""
    deadline = time.monotonic() + 20
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline, process.cmdline()
                time.sleep(0.02)


def long_enough_to_hit():
    """Checkpoints, evaluations and the ends of epochs fall on different steps and on the same."""
    config = letters()
    config.steps, config.checkpoint_every, config.eval.every = 24, 5, 4
    config.trainer.lr, config.trainer.schedule, config.faults.silence_s = 1e-3, "cosine", 8
    config.task.reward = unhurried
    return config


def uneven():
    """Ten steps of two updates, each of several micro-batches. It has a KL term."""
    config = letters()
    rows = [{"prompt": "Say " + "so " * number} for number in range(0, 21, 3)]
    config.task = rlmesh.Task(rows, share_of_letters, eval_data=rows[:3])
    config.steps, config.checkpoint_every, config.trainer.lr = 10, 2, 1e-3
    config.rollout.prompts, config.rollout.group_size = 6, 4
    config.rollout.max_tokens, config.rollout.max_context = 16, 128
    config.rollout.stop = tuple(string.digits + string.ascii_uppercase)
    config.algorithm.minibatches, config.trainer.microbatch_tokens = 2, 80
    return config


def endless():
    """For tests that end a run by themselves. Its reward is never won for good."""
    config = uneven()
    config.steps, config.checkpoint_every, config.eval.every = 100_000, 7, 5
    config.trainer.lr, config.faults.silence_s = 1e-5, 10
    config.rollout.staleness = config.rollout.rescore = config.algorithm.minibatches = 1
    config.rollout.prompts, config.rollout.max_tokens = 3, 6
    return config


async def slow_while_braked(completion):
    if Path(os.environ["TEST_BRAKE"]).exists():
        await asyncio.sleep(5)
    return share_of_letters(completion)


def braked():
    """Its steps are slow while the file $TEST_BRAKE exists, so that it outlasts a test's events."""
    config = endless()
    config.steps, config.task.reward = 200, slow_while_braked
    return config


def distill():
    config = long_enough_to_hit()
    config.task.reward, config.rollout.group_size, config.rollout.staleness = None, 1, 1
    config.algorithm.name, config.algorithm.kl = "distill", 0
    config.reference.model = os.environ["TEST_TEACHER"]
    return config


async def several_turns(chat, turns):
    await chat.send()
    for _ in range(turns - 1):
        await chat.send("On")


def partial():
    """An episode ends under its first version, is cut once, or reaches the bound."""
    config = long_enough_to_hit()
    rows = [{"prompt": f"Say {n}", "turns": turns} for n, turns in enumerate([1, 1, 1, 2, 4])]
    config.task = rlmesh.Task(rows, unhurried, eval_data=rows[:2], episode=several_turns)
    config.steps = 14
    config.trainer.lr = 1e-4  # so that the task is not solved before the end
    config.algorithm.kl = 0
    config.rollout.max_context = 128
    config.rollout.tokens_per_version = 7
    config.rollout.staleness = 2
    config.rollout.rescore = 4
    return config


def sft():
    config = long_enough_to_hit()
    rows = [{"prompt": f"Say {number}", "completion": "ab" * number} for number in range(1, 6)]
    config.task = rlmesh.Task(rows, eval_data=rows[:2])
    config.steps = 60  # its steps are so quick that a shorter run might end before it is killed
    config.algorithm.name, config.algorithm.kl = "sft", 0
    config.trainer.dp, config.trainer.weight_decay = 2, 0.1
    config.trainer.microbatch_tokens = 16  # so that both ranks get some
    return config


def format_1():
    """What wrote tests/format_1/run, in tests/format_1. Neither may ever change."""
    rows = [{"prompt": f"Say {number}"} for number in range(3)]
    task = rlmesh.Task(rows, share_of_letters, eval_data=rows[:1])
    config = rlmesh.Config(model="./model", task=task, out="run", steps=2, device="cpu")
    config.rollout.prompts = config.rollout.group_size = 2
    config.rollout.max_tokens, config.rollout.staleness, config.rollout.rescore = 6, 1, 4
    config.algorithm.kl, config.trainer.lr, config.kernels = 0.01, 1e-2, "torch-fp64"
    return config


def unhurried(completion):
    time.sleep(0.01)
    return share_of_letters(completion)


HOSTILE = "<img src=x onerror=alert(1)></pre><script>alert(1)</script>\x1b]0;[bold]"


async def twice(chat):
    await chat.send()
    await chat.send(HOSTILE)


def doubled_surrogate(tokens):
    return -2 * tokens.log_ratios.exp() * tokens.advantages


def everything():
    config, rows = letters(), [{"prompt": f"Say {number}"} for number in range(5)]
    rewards = {"letters": share_of_letters, HOSTILE: (rlmesh.rewards.length_penalty(0, 99), -0.5)}
    config.task = [
        rlmesh.Task(rows, rewards, eval_data=rows, episode=twice, name="talk", weight=3),
        rlmesh.Task(rows, lambda: 1, eval_data=rows[:1], name="solved"),
    ]
    config.steps, config.rollout.max_context = 2, 200
    config.rollout.prompts = config.rollout.group_size = config.eval.samples = 4
    config.eval.temperature, config.eval.pass_reward = 1, 0.4
    config.algorithm.name, config.algorithm.loss = "dapo", doubled_surrogate
    config.algorithm.minibatches = config.algorithm.epochs = config.generator.replicas = 2
    config.trainer.lora_rank, config.trainer.lr, config.trainer.warmup_steps = 4, 0.02, 2
    config.report.sinks = ("tensorboard", "wandb", "clearml")
    return config


def best_after_steps_1_and_2(episode, answer):
    return float(episode.version in (1, 2))


def evaluated():
    """Two named sets are sampled after every step, and the best checkpoint is not the last."""
    config = letters()
    rows = [{"prompt": f"Say {number}", "answer": f"{number} {HOSTILE}"} for number in range(9)]
    config.task.eval_data = {"few": rows[:2], HOSTILE: rows[2:]}
    config.task.eval_reward = {"letters": (share_of_letters, 0), "best": best_after_steps_1_and_2}
    config.eval.every, config.eval.rows, config.eval.max_tokens = 1, 4, 9
    config.eval.samples, config.eval.temperature, config.eval.keep_best = 2, 1.0, True
    config.steps, config.checkpoints_kept, config.algorithm.kl = 4, 1, 0
    return config


def only_evaluated():
    config = evaluated()
    config.task.data = "no such file.jsonl"
    return config


def files_of(folder):
    return {f.relative_to(folder): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def held_in_a_batch_job(completion, episode):
    """A job that runs its driver gets two steps further each time that it is started."""
    turn = int(os.environ.get("SLURM_RESTART_COUNT", "0"))
    if "SLURM_JOB_ID" in os.environ and episode.version >= 2 * (turn + 1):
        time.sleep(1000)
    return share_of_letters(completion)


def requeued():
    config = letters()
    config.task.reward, config.task.eval_data = held_in_a_batch_job, None
    config.steps, config.algorithm.kl, config.trainer.lr = 6, 0, 1e-3
    config.trainer.dp = 2
    config.rollout.reward_timeout_s = 1000
    return config
