"""The launcher "slurm" under a real Slurm. docs/slurm.md has the command."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.driver import lines, result
from tests.clusters.slurm import slurm_cluster
from tests.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

ROOT = Path(__file__).parents[2]
BARE_DRIVER = [sys.executable, str(Path(__file__).with_name("bare_driver.py"))]
TRAIN = [sys.executable, "-m", "rlmesh.train", "--config", f"{ROOT}/tests/runs.py:requeued"]
UP = "up on node1 node2"
STILL_UP = f"still {UP}"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, tmp_path, monkeypatch):
    """The cluster, on which the test must leave nothing."""
    folder = tmp_path / "it's 100%j $HOME"
    folder.mkdir()
    monkeypatch.chdir(folder)
    yield cluster
    try:
        wait_until(cluster.is_idle, 30)
    finally:
        for job in cluster.jobs():
            cluster.run("scancel", "--signal=KILL", job)


class Command:
    """A command on the login node, whose output goes to a file."""

    def __init__(self, slurm, *args):
        self.log = Path("output").absolute()
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                slurm.command(*args), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )

    def until(self, text):
        wait_until(lambda: text in self.log.read_text() or self.process.poll() is not None, 300)
        assert text in self.log.read_text()

    def finish(self, status):
        assert self.process.wait(600) == status, self.log.read_text()
        return self.log.read_text()


class BatchJob:
    """A job from `sbatch`, whose output goes to a file."""

    def __init__(self, slurm, script):
        self.slurm = slurm
        self.log = Path("output").absolute()
        self.log.touch()
        output = str(self.log).replace("%", "%%")
        self.id = slurm.run("sbatch", "--parsable", f"--output={output}", input=script)

    def until(self, text):
        wait_until(lambda: text in self.log.read_text() or not self.slurm.jobs(), 300)
        assert text in self.log.read_text()

    def update(self, setting):
        self.slurm.run("scontrol", "update", f"job={self.id}", setting)

    def finish(self, state):
        wait_until(lambda: not self.slurm.jobs(), 300)
        assert self.slurm.show(self.id)["JobState"] == state, self.log.read_text()
        return self.log.read_text()


def bare_driver(slurm, **options):
    return Command(slurm, *BARE_DRIVER, json.dumps(options))


def write_program(path, body):
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return shlex.quote(str(path.absolute()))


def python_after(commands):
    """Return a `python_exe` that first runs these commands on node2."""
    body = f'if [ "$(hostname)" = node2 ]; then {commands}; fi; exec {sys.executable} "$@"'
    return write_program(Path("python"), body)


def test_options_reach_slurm_and_the_warning_of_a_time_limit_reaches_the_driver(slurm):
    extra = ["--comment 'two words'", "--time=60"]
    driver = bare_driver(slurm, job_name="a b", time_limit="30:00", slurm_args=extra)
    driver.until(UP)
    [job] = slurm.jobs()
    shown = slurm.run("squeue", "-ho", "%j|%k|%l|%D")
    assert shown == f"a b_{driver.process.pid}|two words|1:00:00|2"
    assert "Listening at tcp://node2:" in next(Path().glob(f"slurm_{job}_*.out")).read_text()
    slurm.run("scontrol", "update", f"job={job}", "TimeLimit=2")
    driver.until("got SIGTERM")
    assert slurm.jobs() == {job: "RUNNING"}
    assert STILL_UP in driver.finish(0)


def test_the_ranks_of_a_cancelled_job_stay_until_the_driver_is_done(slurm):
    driver = bare_driver(slurm)
    driver.until(UP)
    slurm.run("scancel", *slurm.jobs())
    assert STILL_UP in driver.finish(0)


@pytest.mark.parametrize("ending", ["scancel", "scontrol requeuehold"])
def test_in_sbatch_the_ranks_stay_until_the_driver_is_done(slurm, ending):
    job = BatchJob(slurm, f"#!/bin/sh\n#SBATCH --nodes=2\nexec {shlex.join(BARE_DRIVER)} {{}}\n")
    job.until(UP)
    assert slurm.jobs() == {job.id: "RUNNING"}
    slurm.run(*ending.split(), job.id)
    wait_until(lambda: slurm.jobs().get(job.id) in (None, "PENDING"), 300)
    slurm.run("scancel", job.id)
    assert STILL_UP in job.log.read_text()


def test_in_salloc_a_killed_driver_leaves_no_step(slurm):
    script = f"{shlex.join(BARE_DRIVER)} {{}} & echo $! > pid; until [ -e done ]; do sleep 1; done"
    shell = Command(slurm, "salloc", "-N2", "--ntasks-per-node=2", "sh", "-c", script)
    shell.until(UP)
    assert len(slurm.jobs()) == 1
    os.kill(int(Path("pid").read_text()), 9)
    wait_until(lambda: all(len(node.pids()) == 1 for node in slurm.nodes), 30)
    Path("done").touch()
    shell.finish(0)


@pytest.mark.parametrize(
    ("options", "state"), [({}, UP), ({"partition": "closed"}, "PENDING (PartitionDown)")]
)
def test_a_killed_driver_leaves_no_job(slurm, options, state):
    driver = bare_driver(slurm, **options)
    driver.until(state)
    assert len(slurm.jobs()) == 1
    driver.process.kill()
    wait_until(slurm.is_idle, 30)


def test_a_job_ends_by_itself_when_all_of_the_driver_s_processes_are_killed(slurm):
    daemons = set(slurm.login.pids())
    bare_driver(slurm).until(UP)
    [job] = slurm.jobs()
    for pid in sorted(set(slurm.login.pids()) - daemons, reverse=True):  # the guard first
        os.kill(pid, 9)
    wait_until(slurm.is_idle, 30)
    assert slurm.show(job)["JobState"] == "COMPLETED"


def test_a_driver_that_the_nodes_cannot_reach_goes_through_a_worker(slurm):
    driver = bare_driver(slurm, out_of_cluster=True, bind_to="0.0.0.0", monarch_port=23456)
    driver.until(UP)
    listening = subprocess.check_output(slurm.nodes[1].command("ss", "-Hltn"), text=True)
    assert "0.0.0.0:23456" in listening
    driver.process.terminate()
    assert STILL_UP in driver.finish(0)


def test_a_job_that_is_refused_or_never_starts_is_explained(slurm):
    assert "invalid partition specified: big" in bare_driver(slurm, partition="big").finish(2)
    output = bare_driver(slurm, partition="closed", job_start_timeout=1).finish(1)
    assert "is PENDING (PartitionDown) after job_start_timeout=1" in output
    driver = bare_driver(slurm, partition="closed")
    driver.until("PENDING")
    slurm.run("scancel", *slurm.jobs())
    assert "has ended as CANCELLED" in driver.finish(1)


@pytest.mark.parametrize("around", [[], ["salloc", "-N2"]])
def test_a_worker_that_fails_is_explained(slurm, around):
    options = json.dumps({"python_exe": python_after("echo no such environment; exit 3")})
    output = Command(slurm, *around, *BARE_DRIVER, options).finish(1)
    assert re.search(r"(?s)error: .*Slurm job \d+ ha(s|ve) ended.*no such environment", output)


@pytest.fixture(scope="module")
def test_model(model_folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TEST_MODEL", str(model_folder("llama")))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)  # tests/runs.py imports scripts
        yield


@pytest.fixture(scope="module")
def submitted_run(cluster, test_model, tmp_path_factory):
    """An unbroken run and its output. Its first squeue fails, and a worker is 45 s late."""
    folder = tmp_path_factory.mktemp("submitted")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        fail_once = "mkdir failed 2>/dev/null && { echo Socket timed out >&2; exit 1; }"
        write_program(folder / "squeue", f'{fail_once}\nexec {shutil.which("squeue")} "$@"')
        patch.setenv("PATH", str(folder), prepend=os.pathsep)
        options = json.dumps({"python_exe": python_after("sleep 45")})
        flags = ["--cluster.launcher", "slurm", "--cluster.hosts", 2, "--cluster.options", options]
        output = Command(cluster, *TRAIN, *flags, "--out", "run").finish(0)
    return folder / "run", output


@pytest.mark.usefixtures("slurm")
def test_a_submitted_run_outlasts_a_failed_poll_and_a_late_worker(submitted_run):
    run, output = submitted_run
    assert "squeue failed, and will be asked again: Socket timed out" in output
    assert "died" not in output
    # The task's long prompt and the random model's answers are all that it may warn of.
    assert not re.search(r"warning(?!: (step \d|skipped 1 prompts))", output)
    metrics = [line for line in lines(run / "metrics.jsonl") if line["step"]]
    assert [line["logprob_gap"] for line in metrics] == [0.0] * 6


def documented_script():
    """Return the script of docs/slurm.md, for the tests' model and with no GPU."""
    script = (ROOT / "docs/slurm.md").read_text().split("```sh\n")[1].partition("```")[0]
    script = script.replace("#SBATCH --gpus-per-node=8\n", "")
    return re.sub(r"python -m rlmesh.train .* \\", lambda _: f"{shlex.join(TRAIN)} \\", script)


def test_a_run_in_sbatch_goes_on_after_time_limits_with_the_same_bits(slurm, submitted_run):
    job = BatchJob(slurm, documented_script())

    # First Slurm warns of the limit, and the script requeues its job.
    job.until("step 2/6")
    assert slurm.jobs() == {job.id: "RUNNING"}
    job.update("EndTime=now+240")
    job.until("Step 2 is saved")
    wait_until(lambda: slurm.jobs()[job.id] == "PENDING", 300)
    job.update("TimeLimit=60")

    # Then the limit itself comes with no time to spare, and someone else requeues the job.
    job.until("step 4/6")
    # A limit that has passed already, as before any other Slurm might find time for its warning.
    wait_until(lambda: slurm.show(job.id)["RunTime"] > "00:01:00", 300)
    job.update("TimeLimit=1")
    job.finish("TIMEOUT")
    slurm.run("scontrol", "requeue", job.id)
    job.update("TimeLimit=60")

    assert re.findall(r"Resuming after step (\d+)", job.finish("COMPLETED")) == ["2", "4"]
    [run] = Path("outputs").iterdir()
    assert result(run) == result(submitted_run[0])
