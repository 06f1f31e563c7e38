"""The launcher "kubernetes" against a real control plane. docs/kubernetes.md has the command."""

import asyncio
import contextlib
import copy
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

import rlmesh
from rlmesh.config.registry import registered
from rlmesh.config.schema import ClusterConfig
from rlmesh.mesh.kubernetes.launcher import kubernetes_workers
from scripts.driver import lines, result
from scripts.namespaces import network
from tests import runs
from tests.clusters.control_plane import PROGRAMS, ControlPlane, control_plane
from tests.clusters.stand_ins import IMAGE, MONARCH_MESH, Kubelet, stand_ins
from tests.test_placement import without_weights
from tests.waiting import wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

EXAMPLE = Path(__file__).parents[2] / "examples/kubernetes/job.yaml"
LOGS = Path("/srv/shared/run/logs")
LISTEN = "import socket; s = socket.create_server(('', $(MONARCH_PORT)))\nwhile 1: s.accept()"


def with_command(code):
    """A patch for workers that start quickly, as they run `code` and not rlmesh."""
    return {"spec": {"containers": [{"name": "worker", "command": ["python", "-c", code]}]}}


@dataclass
class Team:
    """A namespace with the example's objects but its Job, and a kubeconfig with its rights."""

    cluster: ControlPlane
    kubelet: Kubelet
    namespace: str
    kubeconfig: Path
    volume: Path
    example_job: dict

    def list(self, kind):
        return self.cluster.list(kind, self.namespace)

    def workers(self):
        return [pod for pod in self.list("Pod") if pod["metadata"]["name"].startswith("rlmesh")]

    def leftovers(self):
        """Return the names of the objects that a launcher has caused."""
        found = [one for kind in ("MonarchMesh", "StatefulSet", "Job") for one in self.list(kind)]
        names = [one["metadata"]["name"] for one in found + self.workers()]
        return [name for name in names if name.startswith("rlmesh")]

    def options(self, **changes):
        volumes = {"/srv/shared": "rlmesh-shared"}
        plain = {"image": IMAGE, "volumes": volumes, "pod_patch": with_command(LISTEN)}
        return {"kubeconfig": str(self.kubeconfig), "timeout": 120} | plain | changes

    @contextlib.contextmanager
    def launch(self, options, **settings):
        """Run the launcher alone, in this process."""
        assert options["kubeconfig"]
        config = ClusterConfig(launcher="kubernetes", options=options, **settings)
        with asyncio.Runner() as runner:
            stack = contextlib.AsyncExitStack()
            try:
                pods = runner.run(stack.enter_async_context(kubernetes_workers(config, LOGS)))
                yield pods.addresses
            finally:
                runner.run(stack.aclose())

    def refusal(self, options, error=rlmesh.RunError, **settings):
        with pytest.raises(error) as raised, self.launch(options, **settings):
            pass
        return str(raised.value)

    def submit(self, name, model, *flags):
        """Create the example's Job, for a tiny model on CPUs. Return the driver's pod."""
        job = copy.deepcopy(self.example_job)
        job["metadata"]["name"] = name
        job["spec"]["backoffLimit"] = 0
        driver = job["spec"]["template"]["spec"]["containers"][0]
        driver["env"].append({"name": "TEST_MODEL", "value": "/srv/shared/model"})
        driver["args"] = [
            f"--config={runs.__file__}:letters",
            f"--out=/srv/shared/{name}",
            "--algorithm.kl=0",
            "--cluster.launcher=kubernetes",
            *flags,
        ]
        if not (self.volume / "model").exists():
            shutil.copytree(model, self.volume / "model")
        self.cluster.apply(job, self.namespace)
        return wait_until(lambda: self.driver(name))

    def driver(self, job):
        return next((p for p in self.list("Pod") if p["metadata"]["name"].startswith(job)), None)

    def has_ended(self, job):
        return self.driver(job)["status"]["phase"] in ("Succeeded", "Failed")

    def output(self, job):
        return self.kubelet.log(self.driver(job)).read_text()


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    missing = [program for program in PROGRAMS if shutil.which(program) is None]
    assert not missing, f"these are not on the PATH: {missing}"
    file = os.environ.get("RLMESH_TEST_MONARCH_CRD")
    definition = yaml.safe_load(Path(file).read_text()) if file else MONARCH_MESH
    folder = tmp_path_factory.mktemp("kubernetes")
    with (
        network(folder, "control", *(f"node{n}" for n in range(6))) as (control, *nodes),
        control_plane(control, folder, definition) as cluster,
        stand_ins(cluster, nodes) as kubelet,
    ):
        yield cluster, kubelet, {node.name: node for node in nodes}


@pytest.fixture
def team(kubernetes, tmp_path):
    """After each test, no object of a launcher's may be left, and no process on any node."""
    cluster, kubelet, nodes = kubernetes
    namespace = f"team-{secrets.token_hex(3)}"
    cluster.create("Namespace", None, namespace)
    *objects, job = yaml.safe_load_all(EXAMPLE.read_text())
    volume = {"capacity": {"storage": "1Ti"}, "hostPath": {"path": str(tmp_path)}}
    volume |= {"accessModes": ["ReadWriteMany"], "storageClassName": "shared"}
    cluster.create("PersistentVolume", None, namespace, spec=volume)
    for manifest in objects:
        cluster.apply(manifest, namespace)
    kubeconfig = cluster.kubeconfig(namespace, "rlmesh-driver")
    team = Team(cluster, kubelet, namespace, kubeconfig, tmp_path, job)
    wait_until(lambda: team.list("PersistentVolumeClaim")[0]["status"]["phase"] == "Bound")
    yield team
    wait_until(lambda: not team.leftovers(), timeout_s=60)
    assert not any(node.pids() for node in nodes.values())


def test_the_example_is_valid_as_it_stands(team, tmp_path):
    query = {"dryRun": "All", "fieldValidation": "Strict"}
    job = team.cluster.request("POST", "Job", team.namespace, body=team.example_job, **query)
    driver = job["spec"]["template"]["spec"]["containers"][0]
    command = [sys.executable, *driver["command"][1:], *driver["args"], "--dry-run"]
    config = without_weights(registered()["rl_grpo_qwen3_4b"](), tmp_path / "shape")
    command += [f"--model={config.model}", "--chat.template-args={}"]
    environment = os.environ | {"KUBECONFIG": str(team.kubeconfig)}
    plan = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert plan.returncode == 0, plan.stderr
    assert "host 1" in plan.stdout


def test_two_launches_have_their_own_pods_with_gpus_shared_memory_and_the_volume(team):
    options = team.options(shared_memory_size="16Gi", port=27000, labels={"queue": "long"})
    with team.launch(options, hosts=2, gpu="H100", gpus_per_host=4) as first:
        (mesh,) = team.list("MonarchMesh")
        assert mesh["metadata"]["labels"] == {"queue": "long"}
        pods = team.workers()
        assert first == [f"tcp://{pod['status']['podIP']}:27000" for pod in pods]
        for pod in pods:
            (worker,) = pod["spec"]["containers"]
            assert worker["resources"]["requests"] == {"nvidia.com/gpu": "4"}
            volumes = {volume["name"]: volume for volume in pod["spec"]["volumes"]}
            mounted = {m["mountPath"]: volumes[m["name"]] for m in worker["volumeMounts"]}
            assert mounted.keys() == {"/dev/shm", "/srv/shared"}
            assert mounted["/dev/shm"]["emptyDir"] == {"medium": "Memory", "sizeLimit": "16Gi"}

        with team.launch(team.options()) as second:
            assert len({*first, *second}) == len(team.workers()) == 3
        wait_until(lambda: len(team.workers()) == 2)
        assert team.workers() == pods
        for url in map(urlsplit, first):
            socket.create_connection((url.hostname, url.port)).close()


def test_a_context_chooses_the_cluster_and_the_namespace(team):
    content = json.loads(team.kubeconfig.read_text())
    elsewhere = content["contexts"][0]["context"] | {"namespace": "default"}
    content["contexts"].append({"name": "other", "context": elsewhere})
    team.kubeconfig.write_text(json.dumps(content | {"current-context": "other"}))
    assert 'in the namespace "default"' in team.refusal(team.options())
    assert "typo" in team.refusal(team.options(context="typo"), rlmesh.ConfigError)
    for choice in {"context": "test"}, {"namespace": team.namespace}:
        with team.launch(team.options(**choice)):
            assert team.workers()


@pytest.mark.parametrize(
    ("changes", "settings", "cause"),
    [
        ({}, {"gpu": "H100", "gpus_per_host": 9}, "Insufficient nvidia.com/gpu"),
        ({"volumes": {"/srv/shared": "typo"}}, {}, 'persistentvolumeclaim "typo" not found'),
        ({"image": "typo"}, {}, 'ImagePullBackOff: Back-off pulling image "typo"'),
    ],
)
def test_pods_that_are_late_are_explained(team, changes, settings, cause):
    message = team.refusal(team.options(timeout=6, **changes), **settings)
    assert message.startswith("after cluster.options.timeout=6 s, 0 of 1 pods are ready")
    assert cause in message


def test_a_quota_is_named(team):
    team.cluster.create("ResourceQuota", team.namespace, "small", spec={"hard": {"pods": "1"}})
    wait_until(lambda: team.list("ResourceQuota")[0]["status"])
    message = team.refusal(team.options(timeout=10), hosts=2)
    assert "1 of 2 pods are ready" in message
    assert "exceeded quota: small" in message


def test_a_worker_that_crashes_ends_the_wait_with_its_output(team):
    message = team.refusal(team.options(timeout=None, pod_patch=with_command("import absent")))
    assert "exited with 1" in message
    assert "No module named 'absent'" in message


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"pod_patch": {"spec": {"nodeSelecter": {}}}}, "unknown field .*nodeSelecter"),
        ({"pod_patch": {"nodeSelector": {}}}, "unknown field .*nodeSelector"),
        ({"pod_patch": {"spec": {"volumes": None}}}, "volumeMounts.*Not found"),
        ({"shared_memory_size": "16 GB"}, "quantities must match"),
        ({"image": None}, "need cluster.options.image"),
        ({"volumes": None}, "would not see /srv/shared/run/logs"),
        ({"kubeconfig": "/srv/typo"}, "no file /srv/typo"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_pod_starts(team, changes, cause):
    with pytest.raises(rlmesh.ConfigError, match=cause), team.launch(team.options(**changes)):
        pass
    assert not team.workers()


def test_the_options_of_monarchs_job_keep_their_meaning(team, caplog, monkeypatch):
    from kubernetes import client

    rules = [
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["list"]},
        {"apiGroups": ["monarch.pytorch.org"], "resources": ["*"], "verbs": ["create", "delete"]},
    ]
    team.cluster.request("PATCH", "Role", team.namespace, "rlmesh-driver", {"rules": rules})
    monkeypatch.setattr("rlmesh.mesh.kubernetes.launcher.logger.handlers", [caplog.handler])
    container = client.V1Container(
        name="mine",
        image=IMAGE,
        command=["python", "-c", LISTEN],
        env=[client.V1EnvVar(name="MONARCH_PORT", value="27001")],
    )
    template = client.V1PodTemplateSpec(
        metadata=client.V1ObjectMeta(labels={"pool": "mine"}),
        spec=client.V1PodSpec(containers=[container]),
    )
    options = {"kubeconfig": team.kubeconfig, "timeout": 120}
    assert 'in the namespace "default"' in team.refusal(options | {"pod_template": template})

    options["namespace"] = team.namespace
    with team.launch(options | {"pod_template": template}, hosts=2) as made:
        assert "if this driver is killed, its pods will stay" in caplog.text
        assert made == [f"tcp://{pod['status']['podIP']}:27001" for pod in team.workers()]
        with team.launch(options | {"label_selector": "pool=mine"}) as found:
            assert found == made[:1]
        too_many = options | {"label_selector": "pool=mine", "timeout": 1}
        assert "pod-index=2" in team.refusal(too_many, hosts=3)
        assert len(team.list("MonarchMesh")) == 1

    spec = {"image": IMAGE, "resources": {"cpu": 2}, "shared_memory_size": "1Gi"}
    with team.launch(options | {"image_spec": spec, "pod_patch": with_command(LISTEN)}):
        (mesh,) = team.list("MonarchMesh")
        (worker,) = mesh["spec"]["podTemplate"]["spec"]["containers"]
        assert worker["resources"] == {"requests": {"cpu": "2"}, "limits": {"cpu": "2"}}


def test_pods_outlast_the_lease_while_their_driver_lives(team):
    with team.launch(team.options(lease_s=5)):
        pods = team.workers()
        time.sleep(12)
        assert team.workers() == pods


def test_a_driver_that_is_killed_while_its_pods_wait_for_a_node_leaves_nothing(team):
    options = team.options(lease_s=5, pod_patch={"spec": {"nodeSelector": {"no": "such"}}})
    script = f"""
import asyncio, pathlib
from rlmesh.config.schema import ClusterConfig
from rlmesh.mesh.kubernetes.launcher import kubernetes_workers
workers = kubernetes_workers(ClusterConfig(options={options!r}), pathlib.Path({str(LOGS)!r}))
asyncio.run(workers.__aenter__())
"""
    with subprocess.Popen([sys.executable, "-c", script]) as driver:
        wait_until(lambda: team.workers() or driver.poll() is not None)
        driver.kill()
    assert team.workers()
    wait_until(lambda: not team.leftovers())


def test_a_driver_that_is_killed_leaves_nothing(team, kubernetes, model_folder):
    flags = ["--cluster.hosts=2", '--cluster.options={"lease_s": 20}']
    team.submit("killed", model_folder("llama"), *flags)
    ranks_log = team.volume / "killed/logs/trainer.log"
    wait_until(lambda: team.has_ended("killed") or ranks_log.exists(), timeout_s=300)
    assert len(team.workers()) == 2, team.output("killed")
    *_, nodes = kubernetes
    nodes[team.driver("killed")["spec"]["nodeName"]].kill()
    wait_until(lambda: not team.leftovers())
    assert not any(node.pids() for node in nodes.values())


def test_two_runs_at_once_train_and_clean_up(team, model_folder):
    names = "first", "second"
    for name, hosts in zip(names, (2, 1), strict=True):
        team.submit(name, model_folder("llama"), f"--cluster.hosts={hosts}")
    wait_until(lambda: len(team.workers()) == 3 or any(map(team.has_ended, names)), timeout_s=300)
    assert len(team.list("MonarchMesh")) == 2, [team.output(name) for name in names]
    wait_until(lambda: all(map(team.has_ended, names)), timeout_s=800)
    for name in names:
        assert team.driver(name)["status"]["phase"] == "Succeeded", team.output(name)
        steps = [line for line in lines(team.volume / name / "metrics.jsonl") if line["step"]]
        assert [line["logprob_gap"] for line in steps] == [0.0] * 3
    assert not team.list("MonarchMesh")  # at once, and not by the lease
    first, second = (result(team.volume / name) for name in names)
    assert first["episodes"] == second["episodes"]
    assert (
        first["model"]
        == second["model"]
        != [(team.volume / "model/model.safetensors").read_bytes()]
    )
