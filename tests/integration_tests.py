"""Real training through the command line, on every kind of layout.

    python -m tests.integration_tests OUT --test_suite h100 --ngpu 8

Every case must have gap 0.0, gradients that are not zero, and changed weights. All its episodes,
losses and gradient norms, and its final weights, must be those of one rank, bit for bit.
Ranks share the GPUs there are, over NCCL, or are CPU processes where there are none.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open

import rlmesh
from rlmesh.config.flags import apply_flags
from rlmesh.models.families import read_spec
from rlmesh.run.control import send_request
from scripts.driver import lines, result, share_fork_server, start_hosts
from scripts.random_models import SMALL_QWEN3, SMALL_QWEN3_MOE, SMALL_QWEN3_VL, save_model
from scripts.small_run import shrunk
from tests.family_shapes import SHAPES

CHECKOUT = Path(__file__).parents[1]
TIME_LIMIT_S = 1200


@dataclass(frozen=True)
class Case:
    flags: str
    like: str | None = None  # the one-rank case that this one must repeat
    experts: bool = False
    images: bool = False
    family: str | None = None  # its model is this small one, whatever folder is given
    hosts: int = 1
    then: str | None = None  # the flags with which it resumes after step 2
    staleness: int = 0
    judges: int = 0  # the most replicas of its judge
    needs_card: bool = False


CASES = {
    "dense_one_rank": Case(""),
    "dense_tp2": Case("--trainer.tp 2 --generator.tp 2 --reference.tp 2", "dense_one_rank"),
    "dp2_tp2_generator_tp4": Case(
        "--trainer.dp 2 --trainer.tp 2 --generator.tp 4", "dense_one_rank"
    ),
    "dp2_three_generators": Case(
        "--trainer.dp 2 --generator.replicas 3 --generator.tp 2", "dense_one_rank"
    ),
    "two_hosts": Case("--trainer.dp 2 --generator.tp 2", "dense_one_rank", hosts=2),
    "async_one_rank": Case("", staleness=1),
    "async": Case(
        "--trainer.dp 2 --trainer.tp 2 --generator.replicas 2 --reference.replicas 2",
        "async_one_rank",
        staleness=1,
    ),
    "dp2_resumes_at_tp2": Case(
        "--trainer.dp 2", "async_one_rank", then="--trainer.dp 1 --trainer.tp 2", staleness=1
    ),
    "judge_one_rank": Case("", judges=1),
    "judge_autoscaled": Case(
        "--autoscale.queue 4 --autoscale.sustain-s 0 --autoscale.cooldown-s 0 --autoscale.idle-s 3",
        "judge_one_rank",
        judges=2,
    ),
    "lora_one_rank": Case("--trainer.lora-rank 4"),
    "lora": Case("--trainer.lora-rank 4 --trainer.tp 2 --generator.tp 2", "lora_one_rank"),
    "moe_one_rank": Case("", experts=True),
    "moe_tp4_ep4": Case(
        "--trainer.tp 4 --trainer.ep 4 --generator.tp 4 --generator.ep 4", "moe_one_rank", True
    ),
    "moe_unlike": Case(
        "--trainer.dp 2 --trainer.tp 2 --trainer.ep 2 --trainer.offload-optimizer "
        "--trainer.shard-activations True "
        "--generator.tp 2 --generator.ep 1 --reference.tp 2 --reference.ep 2",
        "moe_one_rank",
        experts=True,
    ),
    "fp8_one_rank": Case("--precision fp8"),
    "fp8_resumes_exactly": Case("--precision fp8", "fp8_one_rank", then="--generator.tp 2"),
    "fp8_resumes": Case(
        "--precision fp8 --trainer.dp 2 --generator.tp 4",
        "fp8_one_rank",
        then="--trainer.dp 1 --trainer.tp 2",
    ),
    "fp8_moe_one_rank": Case("--precision fp8", experts=True),
    "fp8_moe": Case(
        "--precision fp8 --trainer.dp 2 --trainer.tp 2 --trainer.ep 2 --generator.tp 2",
        "fp8_moe_one_rank",
        experts=True,
    ),
    "vision_one_rank": Case("--trainer.vision all", images=True),
    "vision": Case(
        "--trainer.vision all --trainer.dp 2 --generator.tp 2",
        "vision_one_rank",
        images=True,
        then="--trainer.dp 1 --trainer.tp 2",
    ),
    "hybrid_one_rank": Case("", family="qwen3.5-moe-text"),
    "hybrid": Case(
        "--trainer.dp 2 --trainer.ep 2 --generator.tp 2",
        "hybrid_one_rank",
        family="qwen3.5-moe-text",
        then="--trainer.dp 1 --trainer.tp 2",
    ),
    "windowed_one_rank": Case("", family="gpt-oss"),
    "windowed": Case(
        "--trainer.dp 2 --trainer.tp 2 --trainer.ep 2 --generator.tp 2",
        "windowed_one_rank",
        family="gpt-oss",
    ),
    "latent_one_rank": Case("", family="glm4-moe-lite", staleness=1),
    "latent": Case(
        "--trainer.dp 2 --generator.tp 2 --reference.tp 2",
        "latent_one_rank",
        family="glm4-moe-lite",
        staleness=1,
    ),
    "flex_one_rank": Case("--attention flex"),
    "flex": Case("--attention flex --trainer.tp 2 --generator.tp 2", "flex_one_rank"),
    "portable_one_rank": Case("--kernels torch-bf16", needs_card=True),
    "portable": Case(
        "--kernels torch-bf16 --trainer.dp 2 --generator.tp 2", "portable_one_rank", needs_card=True
    ),
}


def config_of(name, folder):
    config = rlmesh.Config(model=folder, task=rlmesh.Task([], float))
    config.trainer.lr = 1e-4
    case, resumes = CASES[name], bool(os.environ.get("CASE_RESUMES"))
    flags = f"{case.flags} {case.then if resumes else ''}".split()
    config = shrunk(apply_flags(config, flags, "", "", ()), Path(folder))
    largest_role = max(
        config.trainer.dp * config.trainer.tp, config.generator.tp, config.reference.tp
    )
    # The "hosts" of a case all have this machine's first GPU.
    gpus = min(torch.cuda.device_count(), 1) if case.hosts > 1 else torch.cuda.device_count()
    config.cluster.nccl_on_shared_gpus = 0 < gpus < largest_role
    config.steps = 2 if case.then and not resumes else 3
    config.rollout.staleness, config.rollout.rescore = case.staleness, 16 * case.staleness
    if case.judges:
        judge = rlmesh.Judge(folder, "Rate {completion}", len, max_replicas=case.judges)
        config.task.reward, config.rollout.reward_timeout_s = [judge, lull], TIME_LIMIT_S
    return config


def lull(episode):
    """Quiet after the bursts: in step 2 until the pool has grown, and in 3 until it has shrunk."""
    wanted = {1: CASES[os.environ["CASE"]].judges, 2: 1}.get(episode.version)
    while wanted and episode.group == episode.episode == 0:
        replicas = send_request(Path(os.environ["CASE_RUN"]), {})[1]["replicas"]
        if [replica["state"] for replica in replicas] == ["serving"] * wanted:
            break
        time.sleep(0.2)
    return 0


def from_environment():
    """The config function that each case's command line names."""
    return config_of(os.environ["CASE"], os.environ["CASE_MODEL"])


def train(name, model, folder):
    """The command's exit status, and the seconds it took."""
    folder.mkdir()
    command = [
        "-m",
        "rlmesh.train",
        "--config",
        f"{__file__}:from_environment",
        "--out",
        folder / "run",
    ]
    environment = {
        **os.environ,
        "OMP_WAIT_POLICY": "passive",  # cases may run side by side, so no idle thread may spin
        "CASE": name,
        "CASE_MODEL": str(model),
        "CASE_RUN": str(folder / "run"),
    }
    started = time.perf_counter()
    with ExitStack() as stack:
        log = stack.enter_context((folder / "output.log").open("w"))
        if CASES[name].hosts > 1:
            addresses = start_hosts(stack, CASES[name].hosts, log)
            command += ["--cluster.launcher", "workers", "--cluster.workers", *addresses]
            if torch.cuda.is_available():
                command += ["--cluster.gpu", "H100", "--cluster.gpus-per-host", "1"]

        def run(env):
            options = {"stdout": log, "stderr": log, "cwd": CHECKOUT, "timeout": TIME_LIMIT_S}
            return subprocess.run([sys.executable, *command], env=env, **options).returncode

        try:
            status = run(environment) or (
                CASES[name].then and run(environment | {"CASE_RESUMES": "1"})
            )
        except subprocess.TimeoutExpired:
            status = "a time-out"
    return status, time.perf_counter() - started


def unchanged_matrices(original, trained):
    """Experts are left aside: one may get no token."""

    def readers(folder):
        opened = [safe_open(file, "pt") for file in folder.glob("model*.safetensors")]
        return {name: reader for reader in opened for name in reader.keys()}  # noqa: SIM118

    before, after = readers(original), readers(trained)
    matrices = [
        n for n, r in after.items() if len(r.get_slice(n).get_shape()) > 1 and ".experts." not in n
    ]
    assert matrices
    return [
        n
        for n in matrices
        if torch.equal(after[n].get_tensor(n), before[n].get_tensor(n).bfloat16())
    ]


def fault(case, run, model, one_rank):
    """What is wrong with a finished run, if anything."""
    metrics = lines(run / "metrics.jsonl")
    gaps = [step["stale_logprob_gap" if step["staleness"] else "logprob_gap"] for step in metrics]
    if [step["staleness"] for step in metrics] != [min(n, case.staleness) for n in range(3)]:
        return "a step has not the staleness that was asked for"
    resumes = json.loads((run / "config.json").read_text())["resumes"]
    if [resume["step"] for resume in resumes] != [2] * bool(case.then):
        return "it did not go on from its checkpoint"
    if gaps != [0.0] * 3:
        return "the gap is not 0.0 at each of three steps"
    if not all(step["grad_norm"] for step in metrics):
        return "a gradient is zero or not finite"
    if metrics[0]["kl"] != 0.0:
        return "the reference differs from the policy at step 1"
    unchanged = unchanged_matrices(model, run / "model")
    if unchanged := [n for n in unchanged if "_proj" in n or not (run / "adapter").exists()]:
        return f"{unchanged[0]} did not change"
    if one_rank is None:
        return None
    if not (one_rank / "model").exists():
        return "its one-rank case did not finish"
    ours, theirs = (
        [e for e in lines(r / "episodes.jsonl") if e["step"] == 1] for r in (run, one_rank)
    )
    if ours != theirs:
        return "step 1's episodes are not those of one rank"
    if case.judges:
        changes = [(e["to"], e["reason"].partition(":")[0]) for e in lines(run / "scaling.jsonl")]
        if (changes[0], changes[-1]) != ((case.judges, "autoscaler"), (1, "autoscaler")):
            return "the autoscaler did not grow the pool and then shrink it"
    for step, expected in zip(metrics, lines(one_rank / "metrics.jsonl"), strict=True):
        for name in ("loss", "grad_norm", "weights_digest"):
            if step[name] != expected[name]:
                return f"step {step['step']}'s {name} is not that of one rank"
    if result(run) != result(one_rank):
        return "its episodes or its final weights are not those of one rank"
    return None


def describe(config):
    def sizes(role):
        chosen = {name: getattr(role, name, None) for name in ("replicas", "dp", "tp", "ep")}
        return " ".join(f"{name}={size}" for name, size in chosen.items() if (size or 1) > 1) or "1"

    return f"{sizes(config.trainer):<16}{sizes(config.generator):<18}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("out", type=Path, help="gets a folder for each case; must be new or empty")
    parser.add_argument("--test_suite", choices=["h100"], default="h100")
    parser.add_argument(
        "--ngpu", type=int, default=8, help="the most trainer and generator ranks of a case"
    )
    parser.add_argument(
        "--hf_assets_path", type=Path, help="a model folder; else small random Qwen3s"
    )
    parser.add_argument("--test_name", nargs="+", choices=["all", *CASES], default=["all"])
    parser.add_argument("--jobs", type=int, default=1, help="cases to run at once")
    options = parser.parse_args()
    out, given = options.out.resolve(), options.hf_assets_path
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        parser.error(f"{out} exists and is not an empty folder")
    if options.ngpu < 1 or options.jobs < 1:
        parser.error("--ngpu and --jobs must be at least 1")
    try:
        given_has_experts = given and read_spec(given, 0).num_experts
    except rlmesh.ConfigError as error:
        parser.error(str(error))
    share_fork_server()
    dense = given.resolve() if given else save_model(out / "random-qwen3", SMALL_QWEN3)
    sparse = dense if given_has_experts else save_model(out / "random-qwen3-moe", SMALL_QWEN3_MOE)

    named = CASES if "all" in options.test_name else options.test_name
    chosen = {*named, *(CASES[name].like for name in named)}
    seeing = save_model(out / "random-qwen3-vl", SMALL_QWEN3_VL)
    models = {
        name: sparse if case.experts else seeing if case.images else dense
        for name, case in CASES.items()
        if name in chosen
    }
    for name in models:
        if family := CASES[name].family:
            models[name] = save_model(out / f"random-{family}", SHAPES[family])
    configs = {name: config_of(name, model) for name, model in models.items()}
    ranks = {
        name: c.trainer.dp * c.trainer.tp + c.generator.replicas * c.generator.tp
        for name, c in configs.items()
    }
    lacking = {name: f"{count} ranks" for name, count in ranks.items() if count > options.ngpu}
    if not torch.accelerator.is_available():
        lacking |= {name: "an accelerator" for name in models if CASES[name].needs_card}
    failed = False
    print(f"{'case':<24}{'trainer':<16}{'generator':<18}{'seconds':>7}  result")
    with ThreadPoolExecutor(options.jobs) as pool:
        runs = {n: pool.submit(train, n, models[n], out / n) for n in models if n not in lacking}
        for name, config in configs.items():
            seconds, verdict = 0, f"skipped: needs {lacking.get(name)}"
            if name in runs:
                (status, seconds), like = runs[name].result(), CASES[name].like
                one_rank = like and out / like / "run"
                problem = (
                    f"ended with {status}"
                    if status
                    else fault(CASES[name], out / name / "run", models[name], one_rank)
                )
                verdict = f"FAILED: {problem}; see {out / name}" if problem else "passed"
                failed |= problem is not None
            print(f"{name:<24}{describe(config)}{seconds:>7.0f}  {verdict}", flush=True)
    if not any(name in runs for name in named):
        print("FAILED: every case that was asked for was skipped")
        return 1
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
