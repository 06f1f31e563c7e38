"""Kubernetes's real control plane, on a host of `network`, with a client for the tests."""

import contextlib
import ctypes
import json
import os
import secrets
import subprocess
from pathlib import Path

import requests

from tests.waiting import wait_until

PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
_CONTROLLERS = (
    "garbage-collector",
    "job",
    "persistentvolume-binder",
    "resourcequota",
    "serviceaccount",
    "statefulset",
    "ttl-after-finished",
)
_CLONE_NEWNET = 0x40000000
_GROUPS = {
    "CustomResourceDefinition": "apiextensions.k8s.io/v1",
    "Job": "batch/v1",
    "MonarchMesh": "monarch.pytorch.org/v1alpha1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "Role": "rbac.authorization.k8s.io/v1",
    "RoleBinding": "rbac.authorization.k8s.io/v1",
    "StatefulSet": "apps/v1",
}
_PLURALS = {"MonarchMesh": "monarchmeshes", "NetworkPolicy": "networkpolicies"}


class ControlPlane:
    """An administrator's view of the cluster. It works only from inside the hosts' network."""

    def __init__(self, host, folder):
        self.url = f"https://{host.ip}:6443"
        self.certificate = folder / "apiserver.crt"
        self.token = secrets.token_hex(16)
        self.folder = folder
        self._session = requests.Session()
        self._session.trust_env = False
        self._session.verify = str(self.certificate)
        self._session.headers["Authorization"] = f"Bearer {self.token}"

    def request(self, method, kind, namespace=None, name="", body=None, **query):
        group = f"apis/{_GROUPS[kind]}" if kind in _GROUPS else "api/v1"
        scope = f"namespaces/{namespace}/" if namespace else ""
        url = f"{self.url}/{group}/{scope}{_PLURALS.get(kind, kind.lower() + 's')}/{name}"
        headers = {"Content-Type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self._session.request(
            method, url.rstrip("/"), json=body, params=query, headers=headers, timeout=60
        )
        if not response.ok:
            raise requests.HTTPError(response.text, response=response)
        return response.json()

    def create(self, kind, namespace, name, **fields):
        manifest = {"apiVersion": _GROUPS.get(kind, "v1"), "kind": kind, **fields}
        manifest["metadata"] = fields.get("metadata", {}) | {"name": name}
        return self.apply(manifest, namespace)

    def apply(self, manifest, namespace=None):
        """Create an object. As for kubectl, a field that the server does not know is an error."""
        kind = manifest["kind"]
        return self.request("POST", kind, namespace, body=manifest, fieldValidation="Strict")

    def list(self, kind, namespace=None):
        return self.request("GET", kind, namespace)["items"]

    def kubeconfig(self, namespace="default", account=None):
        """Write a kubeconfig for a service account, or else for the administrator."""
        token = self.token
        if account is not None:
            answer = self.request("POST", "ServiceAccount", namespace, f"{account}/token", body={})
            token = answer["status"]["token"]
        server = {"server": self.url, "certificate-authority": str(self.certificate)}
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": context}],
            "current-context": "test",
        }
        file = self.folder / f"kubeconfig-{secrets.token_hex(4)}"
        file.write_text(json.dumps(content))
        return file

    def is_ready(self):
        with contextlib.suppress(OSError):  # there is no certificate yet, or nobody listens
            return self._session.get(f"{self.url}/readyz", timeout=60).ok
        return False


@contextlib.contextmanager
def inside(host):
    """Move this thread to a host's network, with the threads and processes that it starts."""

    def enter(file):
        if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "setns")

    with Path("/proc/thread-self/ns/net").open() as home:
        with Path("/run/netns", host.namespace).open() as namespace:
            enter(namespace)
        try:
            yield
        finally:
            enter(home)


@contextlib.contextmanager
def control_plane(host, folder, definition):
    """Run the control plane with a CRD on `host`, and this thread too. Logs go to `folder`."""
    cluster = ControlPlane(host, folder)
    key = folder / "accounts.key"
    subprocess.run(["openssl", "genrsa", "-out", key], check=True, capture_output=True)
    (folder / "tokens.csv").write_text(f"{cluster.token},admin,admin,system:masters\n")
    with contextlib.ExitStack() as stack:

        def start(program, *flags):
            log = stack.enter_context((folder / f"{program}.log").open("w"))
            command = host.command(program, *flags)
            environment = {"PATH": os.environ["PATH"]}
            process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)

        start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={host.ip}",
            f"--cert-dir={folder}",
            f"--token-auth-file={folder}/tokens.csv",
            "--authorization-mode=RBAC",
            f"--service-account-issuer={cluster.url}",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--service-cluster-ip-range=10.78.0.0/24",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
            "--disable-admission-plugins=TaintNodesByCondition",  # no node sends heartbeats
        )
        stack.enter_context(inside(host))
        wait_until(cluster.is_ready)
        # The garbage collector looks for new kinds only every 30 s, so this comes before it.
        cluster.apply(definition)
        definition_name = definition["metadata"]["name"]
        wait_until(lambda: _is_established(cluster, definition_name))
        flags = [f"--kubeconfig={cluster.kubeconfig()}", "--secure-port=0", "--leader-elect=false"]
        controllers = ",".join(f"{name}-controller" for name in _CONTROLLERS)
        start("kube-controller-manager", *flags, f"--controllers={controllers}")
        start("kube-scheduler", *flags)
        yield cluster


def _is_established(cluster, name):
    status = cluster.request("GET", "CustomResourceDefinition", name=name)["status"]
    return ("Established", "True") in {(c["type"], c["status"]) for c in status["conditions"] or ()}
