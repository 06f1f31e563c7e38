"""What a cluster on one machine lacks: Monarch's operator, and a kubelet with a container engine.

A node is a host of `network`, and runs one pod at a time. The one image is this environment.
"""

import contextlib
import os
import re
import shlex
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from pathlib import Path

import requests

from scripts.namespaces import Host

IMAGE = "rlmesh:0.1.0"
_ROOT = Path(__file__).parents[2]
_OPEN = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
_SPEC = {
    "type": "object",
    "required": ["replicas", "podTemplate"],
    "properties": {
        "replicas": {"type": "integer", "minimum": 1},
        "port": {"type": "integer", "default": 26600},
        "podTemplate": {"type": "object", "properties": {"metadata": _OPEN, "spec": _OPEN}},
    },
}
_SCHEMA = {
    "type": "object",
    "required": ["spec"],
    "properties": {"spec": _SPEC},
    "x-kubernetes-validations": [{"rule": "self.metadata.name.matches('^[a-z][a-z0-9]{0,62}$')"}],
}
# What version 0.2 of the operator asks of a MonarchMesh, but for the schema of a pod.
MONARCH_MESH = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "monarchmeshes.monarch.pytorch.org"},
    "spec": {
        "group": "monarch.pytorch.org",
        "scope": "Namespaced",
        "names": {"kind": "MonarchMesh", "plural": "monarchmeshes"},
        "versions": [
            {
                "name": "v1alpha1",
                "served": True,
                "storage": True,
                "schema": {"openAPIV3Schema": _SCHEMA},
            }
        ],
    },
}


class Operator:
    """Gives each MonarchMesh a StatefulSet. Kubernetes's own controllers do the rest."""

    def __init__(self, cluster):
        self._cluster = cluster
        self._seen = set()

    def reconcile(self):
        for mesh in self._cluster.list("MonarchMesh"):
            if mesh["metadata"]["uid"] not in self._seen:
                self._seen.add(mesh["metadata"]["uid"])
                self._create_stateful_set(mesh)

    def _create_stateful_set(self, mesh):
        name, namespace, uid = (mesh["metadata"][key] for key in ("name", "namespace", "uid"))
        labels = {"app.kubernetes.io/name": "monarch-worker", "monarch.pytorch.org/mesh-name": name}
        template = mesh["spec"]["podTemplate"]
        template.setdefault("metadata", {}).setdefault("labels", {}).update(labels)
        owner = {"apiVersion": mesh["apiVersion"], "kind": mesh["kind"], "name": name, "uid": uid}
        spec = {
            "replicas": mesh["spec"]["replicas"],
            "podManagementPolicy": "Parallel",
            "selector": {"matchLabels": labels},
            "template": template,
        }
        metadata = {"ownerReferences": [owner]}
        self._cluster.create("StatefulSet", namespace, name, metadata=metadata, spec=spec)


@dataclass
class _Container:
    host: Host
    process: subprocess.Popen
    log: Path
    has_started: bool = False


class Kubelet:
    """Runs the command of each scheduled pod's first container, and reports on it.

    The command has its own network, host name, process ids and mounts. It is never restarted, and
    a deleted pod is killed at once. A service account's token is in the file named by KUBECONFIG.
    """

    def __init__(self, cluster, hosts):
        self._cluster = cluster
        self._hosts = {host.name: host for host in hosts}
        self._containers = {}
        self._reported = {}
        room = {"pods": "1", "cpu": "64", "memory": "1Ti", "nvidia.com/gpu": "8"}
        for name in self._hosts:
            cluster.create("Node", None, name, status={"capacity": room, "allocatable": room})

    def log(self, pod):
        return (
            self._cluster.folder / f"{pod['metadata']['namespace']}-{pod['metadata']['name']}.log"
        )

    def reconcile(self):
        for pod in self._cluster.list("Pod"):
            name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
            if "nodeName" not in pod["spec"]:
                continue
            if "deletionTimestamp" in pod["metadata"]:
                if container := self._containers.pop(uid, None):
                    _stop(container)
                self._cluster.request("DELETE", "Pod", namespace, name, gracePeriodSeconds=0)
            elif (status := self._status(pod)) != self._reported.get(uid):
                self._cluster.request(
                    "PATCH", "Pod", namespace, f"{name}/status", {"status": status}
                )
                self._reported[uid] = status

    def stop(self):
        for container in self._containers.values():
            _stop(container)

    def _status(self, pod):
        spec = pod["spec"]["containers"][0]
        host = self._hosts[pod["spec"]["nodeName"]]

        def status(phase, state, is_ready=False, **more):
            container = {"name": spec["name"], "image": spec["image"], "imageID": ""}
            states = dict.fromkeys(("waiting", "running", "terminated")) | state
            container |= {"ready": is_ready, "restartCount": 0, "state": states, **more}
            return {
                "phase": phase,
                "podIP": host.ip,
                "conditions": [{"type": "Ready", "status": str(is_ready)}],
                "containerStatuses": [container],
            }

        if spec["image"] != IMAGE:
            message = f'Back-off pulling image "{spec["image"]}"'
            return status(
                "Pending", {"waiting": {"reason": "ImagePullBackOff", "message": message}}
            )
        if pod["metadata"]["uid"] not in self._containers:
            self._containers[pod["metadata"]["uid"]] = self._start(pod, host)
        container = self._containers[pod["metadata"]["uid"]]
        code = container.process.poll()
        if code is None:
            container.has_started = container.has_started or _passes_startup_probe(spec, host)
            return status("Running", {"running": {}}, container.has_started)
        end = {"exitCode": code if code >= 0 else 128 - code}
        if code and spec["terminationMessagePolicy"] == "FallbackToLogsOnError":
            end["message"] = container.log.read_text()[-2048:]
        if pod["spec"]["restartPolicy"] == "Never":
            return status("Failed" if code else "Succeeded", {"terminated": end})
        waiting = {"waiting": {"reason": "CrashLoopBackOff"}}
        return status("Running", waiting, lastState={"terminated": end})

    def _start(self, pod, host):
        name, namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        spec = pod["spec"]["containers"][0]
        folder = self._cluster.folder / pod["metadata"]["uid"]
        folder.mkdir()
        (folder / "hosts").write_text(f"127.0.0.1 localhost\n{host.ip} {name}\n")
        fields = {"status.podIP": host.ip}
        declared = {
            v["name"]: fields[v["valueFrom"]["fieldRef"]["fieldPath"]]
            if "valueFrom" in v
            else v["value"]
            for v in spec.get("env", [])
        }
        environment = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": str(_ROOT),
            "PYTHONUNBUFFERED": "1",
            "OMP_WAIT_POLICY": "passive",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "KUBECONFIG": str(
                self._cluster.kubeconfig(namespace, pod["spec"]["serviceAccountName"])
            ),
        }
        command = [
            re.sub(r"\$\((\w+)\)", lambda match: declared.get(match[1], match[0]), word)
            for word in spec["command"] + spec.get("args", [])
        ]
        script = " && ".join(map(shlex.join, [*self._mounts(pod), ["exec", *command]]))
        isolate = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", script]
        with self.log(pod).open("w") as log:
            process = subprocess.Popen(
                replace(host, name=name, hosts_file=folder / "hosts").command(*isolate),
                env=environment | declared,
                cwd=folder,
                stdout=log,
                stderr=log,
            )
        return _Container(host, process, self.log(pod))

    def _mounts(self, pod):
        """Yield the commands that mount a pod's volumes, which must lie in /srv or at /dev/shm."""
        yield ["mount", "-t", "tmpfs", "tmpfs", "/srv"]
        yield ["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", "/dev/shm"]
        volumes = {volume["name"]: volume for volume in pod["spec"].get("volumes", [])}
        for mount in pod["spec"]["containers"][0].get("volumeMounts", []):
            volume, path = volumes[mount["name"]], mount["mountPath"]
            if "projected" in volume:  # the service account's token
                continue
            assert path == "/dev/shm" or path.startswith("/srv/")
            yield ["mkdir", "-p", path]
            if "emptyDir" in volume:
                yield ["mount", "-t", "tmpfs", "tmpfs", path]
                continue
            where = pod["metadata"]["namespace"], volume["persistentVolumeClaim"]["claimName"]
            bound = self._cluster.request("GET", "PersistentVolumeClaim", *where)["spec"]
            source = self._cluster.request("GET", "PersistentVolume", name=bound["volumeName"])
            yield ["mount", "--bind", source["spec"]["hostPath"]["path"], path]


def _passes_startup_probe(container, host):
    if "startupProbe" not in container:
        return True
    with socket.socket() as probe:
        probe.settimeout(5)
        return probe.connect_ex((host.ip, container["startupProbe"]["tcpSocket"]["port"])) == 0


def _stop(container):
    if container.process.poll() is None:  # or else its host may have another pod by now
        container.host.kill()
    container.process.wait()


@contextlib.contextmanager
def stand_ins(cluster, hosts):
    """Run the operator and the kubelet in a thread, and yield the kubelet."""
    operator, kubelet = Operator(cluster), Kubelet(cluster, hosts)
    is_over = threading.Event()

    def reconcile():
        while not is_over.wait(0.5):
            try:
                operator.reconcile()
                kubelet.reconcile()
            except requests.HTTPError as error:
                if error.response.status_code != 404:  # or else it was deleted meanwhile
                    raise

    thread = threading.Thread(target=reconcile)
    thread.start()
    try:
        yield kubelet
    finally:
        is_over.set()
        thread.join()
        kubelet.stop()
