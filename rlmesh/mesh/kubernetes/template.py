"""Build the template of the workers' pods."""

from pathlib import Path
from typing import Any

from rlmesh.config.schema import ClusterConfig
from rlmesh.errors import ConfigError
from rlmesh.mesh.kubernetes.options import ImageSpec, Options
from rlmesh.placement.hardware import kubernetes_resource

Manifest = dict[str, Any]

PORT_VARIABLE = "MONARCH_PORT"
_SHARED_MEMORY = "/dev/shm"
_CREDENTIALS = "/var/run/secrets/kubernetes.io/serviceaccount"
_STARTUP_PROBE = {"periodSeconds": 2, "failureThreshold": 450}  # a first import can take minutes


def pod_template(cluster: ClusterConfig, options: Options, driver: Manifest | None) -> Manifest:
    """Return the workers' template. What the options leave open is as in `driver`, a pod's spec."""
    worker = {
        "name": "worker",
        # Kubernetes expands $(NAME) itself, with no shell.
        "command": ["python", "-m", "rlmesh.worker", f"tcp://$(POD_IP):$({PORT_VARIABLE})"],
        "env": [
            {"name": "POD_IP", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
            {"name": PORT_VARIABLE, "value": str(options.port)},
        ],
        "startupProbe": {"tcpSocket": {"port": options.port}, **_STARTUP_PROBE},
        "terminationMessagePolicy": "FallbackToLogsOnError",  # puts a traceback in the pod's status
    }
    if cluster.gpu is not None:
        worker["resources"] = {"limits": {kubernetes_resource(cluster.gpu): cluster.gpus_per_host}}

    layers = [{"containers": [worker], "automountServiceAccountToken": False}]
    if driver is not None:
        layers.append(_like_driver(driver, with_volumes=options.volumes is None))
    if options.image is not None:
        layers.append(_in_worker(image=options.image))
    if options.image_spec is not None:
        layers += _from_image_spec(options.image_spec)
    # A container's own /dev/shm has 64 MB, and weights and NCCL's buffers pass through it.
    memory = {"medium": "Memory"}
    if size := (options.image_spec or options).shared_memory_size:
        memory["sizeLimit"] = size
    layers.append(_mount("rlmesh-shm", _SHARED_MEMORY, {"emptyDir": memory}))
    for index, (path, source) in enumerate((options.volumes or {}).items()):
        if isinstance(source, str):
            source = {"persistentVolumeClaim": {"claimName": source}}
        layers.append(_mount(f"rlmesh-{index}", path, source))

    template: Manifest = {}
    for layer in layers:
        template = _merge(template, {"spec": layer})
    return _merge(template, options.pod_patch)


def check_template(template: Manifest, logs: Path) -> None:
    """Raise ConfigError if the workers would have no image, or would not see the run's folder."""
    worker: Manifest = next(iter(template.get("spec", {}).get("containers", [])), {})
    if worker.get("name") != "worker":
        raise ConfigError("a container in cluster.options.pod_patch needs a name, such as 'worker'")
    if "image" not in worker:
        raise ConfigError(
            "the workers need cluster.options.image, as the driver finds no pod of its own in "
            "their namespace to take it from"
        )
    paths = [mount["mountPath"] for mount in worker.get("volumeMounts", []) if "mountPath" in mount]
    if not any(logs.absolute().is_relative_to(path) for path in paths if path != _SHARED_MEMORY):
        raise ConfigError(
            f"the workers would not see {logs}, as they mount only {', '.join(paths)}; put `out` "
            "on a volume that all pods share, and name that in cluster.options.volumes"
        )


def _like_driver(driver: Manifest, with_volumes: bool) -> Manifest:
    """Return what a worker takes from the driver's pod, so as to see and own the same files."""
    container = driver["containers"][0]
    worker = _pick(container, "image", "imagePullPolicy", "workingDir", "securityContext")
    spec = _pick(driver, "imagePullSecrets", "securityContext")
    if with_volumes:
        mounts = container.get("volumeMounts", [])
        mounts = [m for m in mounts if m["mountPath"] not in (_SHARED_MEMORY, _CREDENTIALS)]
        names = {mount["name"] for mount in mounts}
        worker["volumeMounts"] = mounts
        spec["volumes"] = [one for one in driver.get("volumes", []) if one["name"] in names]
    return spec | _in_worker(**worker)


def _from_image_spec(spec: ImageSpec) -> list[Manifest]:
    layers = [_in_worker(image=spec.image)]
    if spec.resources is not None:
        amounts = {name: str(amount) for name, amount in spec.resources.items()}
        layers.append(_in_worker(resources={"requests": amounts, "limits": amounts}))
    if spec.enable_fuse:
        device = {"hostPath": {"path": "/dev/fuse", "type": "CharDevice"}}
        layers.append(_mount("rlmesh-fuse", "/dev/fuse", device))
        layers.append(_in_worker(securityContext={"privileged": True}))
    return layers


def _mount(name: str, path: str, source: Manifest) -> Manifest:
    mount = {"name": name, "mountPath": path}
    return {"volumes": [{"name": name, **source}]} | _in_worker(volumeMounts=[mount])


def _in_worker(**settings: Any) -> Manifest:
    return {"containers": [{"name": "worker", **settings}]}


def _pick(manifest: Manifest, *keys: str) -> Manifest:
    return {key: manifest[key] for key in keys if key in manifest}


def _merge(base: Any, patch: Any) -> Any:
    """Merge objects by key, and lists of named objects by name. A None removes its key."""
    if isinstance(base, dict) and isinstance(patch, dict):
        merged = base | {key: _merge(base.get(key), value) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(base, list) and isinstance(patch, list) and all(map(_item_key, base + patch)):
        by_key = _merge({_item_key(one): one for one in base}, {_item_key(p): p for p in patch})
        return list(by_key.values())
    return patch


def _item_key(item: Any) -> str | None:
    """Return what tells a list's item from the others. One volume may have several mounts."""
    return item.get("mountPath", item.get("name")) if isinstance(item, dict) else None
