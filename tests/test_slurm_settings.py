"""What needs no Slurm. tests/clusters/test_slurm.py has the rest."""

import inspect
from dataclasses import fields
from functools import partial
from pathlib import Path

import pytest
from monarch.job import SlurmJob

from rlmesh import Config, ConfigError, Task
from rlmesh.config.schema import ClusterConfig
from rlmesh.mesh.slurm.launcher import check_slurm
from rlmesh.mesh.slurm.options import Options, parse_options, sbatch_arguments
from rlmesh.store.requeue import folder_in_job


def test_every_argument_of_monarch_s_job_is_an_option():
    arguments = set(inspect.signature(SlurmJob).parameters) - {"meshes"}
    assert arguments <= {field.name for field in fields(Options)}


@pytest.mark.parametrize(
    ("options", "expected"), [({}, ["--gpus-per-node=8"]), ({"gpus_per_node": None}, [])]
)
def test_a_job_asks_for_the_gpus_of_the_config_unless_an_option_differs(options, expected):
    cluster = ClusterConfig(launcher="slurm", hosts=3, gpu="H100", options=options)
    arguments = sbatch_arguments(parse_options(cluster), cluster.hosts, Path())
    assert "--nodes=3" in arguments
    assert [argument for argument in arguments if "gpus" in argument] == expected


def test_a_flag_s_value_may_be_the_next_item_of_slurm_args():
    given = ["--constraint", "h100", "-x", "node[1-2]", "--comment", "a b", "--nice=1", "stray"]
    options = parse_options(ClusterConfig(launcher="slurm", options={"slurm_args": given}))
    expected = ["--constraint=h100", "-xnode[1-2]", "--comment=a b", "--nice=1"]
    assert sbatch_arguments(options, 1, Path())[-4:] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"partion": "big"}, "did you mean 'partition'"),
        ({"monarch_port": 70000}, "monarch_port=70000 must be from 1 to 65535"),
        ({"bind_to": "node1"}, "bind_to='node1'"),
        ({"slurm_args": ["--comment=it's"]}, "No closing quotation"),
        ({"python_exe": "/it's/python"}, "python_exe has .*No closing quotation"),
        ({"job_name": "team/run"}, "cannot have a '/'"),
        ({"attach_to": "node1"}, "attach_to: a worker's address is tcp://HOST:PORT"),
        ({}, "Slurm job 7, which has only 1; ask for --nodes=2"),
    ],
)
def test_a_job_that_cannot_work_is_refused(monkeypatch, options, message):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "1")
    with pytest.raises(ConfigError, match=message):
        check_slurm(ClusterConfig(launcher="slurm", hosts=2, options=options))


def test_each_run_of_a_requeued_job_finds_its_own_folder(monkeypatch, tmp_path):
    def config(seed):
        return Config(model="m", task=Task("rows.jsonl", partial(lambda: 0)), seed=seed)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    configs = [config(1), config(2)]  # these stay, so that the next ones have other addresses
    endings = [folder_in_job(one).name.partition("job")[2] for one in configs]
    folders = [Path(f"outputs/earlier-job{ending}") for ending in endings]
    for folder in folders:
        folder.mkdir(parents=True)
    assert folder_in_job(config(1)) not in folders

    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert [folder_in_job(config(seed)) for seed in (1, 2)] == folders
    Path(f"outputs/twin-job{endings[1]}").mkdir()
    with pytest.raises(ConfigError, match="give each its own out"):
        folder_in_job(config(2))
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    assert folder_in_job(config(1)) not in folders
