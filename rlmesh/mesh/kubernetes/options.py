"""What `cluster.options` may hold for the launcher "kubernetes"."""

from dataclasses import asdict, dataclass, field, fields, is_dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

from rlmesh.config.fields import check_ranges, with_declared_types
from rlmesh.config.ranges import NonBlankText, NonNegativeFloat, Port, Timeout
from rlmesh.errors import ConfigError, suggest

DEFAULT_PORT = 26600
POD_INDEX_LABEL = "apps.kubernetes.io/pod-index"

_Group = TypeVar("_Group", "Options", "ImageSpec")

_TEMPLATE_OPTIONS = ("image", "image_spec", "volumes", "shared_memory_size", "pod_patch")
_MESH_OPTIONS = (*_TEMPLATE_OPTIONS, "pod_template", "labels", "annotations")
# Each of these options leaves no use for those that it lists.
_EXCLUDES = {
    "label_selector": _MESH_OPTIONS,
    "pod_rank_label": _MESH_OPTIONS,
    "pod_template": _TEMPLATE_OPTIONS,
    "image_spec": ("image", "shared_memory_size"),
}


@dataclass(kw_only=True)
class ImageSpec:
    """The fields of Monarch's class of this name."""

    image: NonBlankText
    resources: dict[str, str | int | float] | None = None
    enable_fuse: bool = False
    shared_memory_size: str | None = None


@dataclass(kw_only=True)
class Options:
    """docs/kubernetes.md describes each field."""

    kubeconfig: str | Path | None = None
    context: NonBlankText | None = None
    namespace: NonBlankText | None = None
    timeout: NonNegativeFloat | None = None
    lease_s: Timeout = 300.0
    image: NonBlankText | None = None
    volumes: dict[str, str | dict[str, Any]] | None = None
    shared_memory_size: str | None = None
    pod_patch: dict[str, Any] = field(default_factory=dict)

    # The arguments of Monarch's `KubernetesJob.add_mesh`.
    image_spec: Any = None  # an `ImageSpec`, once parsed
    pod_template: Any = None  # a dict, or the client's `V1PodTemplateSpec`
    label_selector: str | None = None
    pod_rank_label: str = POD_INDEX_LABEL
    port: Port = DEFAULT_PORT
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)

    @property
    def uses_existing_pods(self) -> bool:
        return bool(self.label_selector) or self.pod_rank_label != POD_INDEX_LABEL

    @property
    def is_monarchs_job(self) -> bool:
        """Whether the pods are described as for Monarch's job, whose defaults then hold."""
        return self.uses_existing_pods or bool(self.image_spec) or self.pod_template is not None


def parse_options(given: dict[str, Any]) -> Options:
    """Check `cluster.options` without asking the cluster, and raise ConfigError for a bad one."""
    if find_spec("kubernetes") is None:
        raise ConfigError("cluster.launcher='kubernetes' needs the extra: rlmesh[kubernetes]")
    options = _parse(Options, given, "cluster.options")
    changed = {name for name in given if getattr(options, name) != getattr(Options(), name)}
    for name, excluded in _EXCLUDES.items():
        if name in changed and (others := changed.intersection(excluded)):
            raise ConfigError(f"cluster.options cannot have both {name!r} and {min(others)!r}")
    for path in options.volumes or ():
        if not Path(path).is_absolute():
            raise ConfigError(
                f"cluster.options.volumes has {path!r} for a key, which must be an absolute "
                'path, as in {"/shared": "my-claim"}'
            )
    template = options.pod_template
    if not (template is None or isinstance(template, dict) or hasattr(template, "to_dict")):
        raise ConfigError(
            f'cluster.options.pod_template={template!r} must be {{"spec": ...}}, or a '
            "V1PodTemplateSpec"
        )
    _check_patch(options.pod_patch)
    if (spec := options.image_spec) is not None:
        values = asdict(spec) if is_dataclass(spec) and not isinstance(spec, type) else spec
        if not isinstance(values, dict) or values.get("image") is None:
            raise ConfigError(f'cluster.options.image_spec={spec!r} must be {{"image": ...}}')
        options.image_spec = _parse(ImageSpec, values, "cluster.options.image_spec")
    return options


def _check_patch(patch: dict[str, Any]) -> None:
    """Check the form of the part that the launcher reads. The API server checks the rest."""
    spec = patch.get("spec", {})
    containers = spec.get("containers", []) if isinstance(spec, dict) else None
    if not (isinstance(containers, list) and all(isinstance(one, dict) for one in containers)):
        raise ConfigError(
            f"cluster.options.pod_patch has the spec {spec!r}; write it as in "
            '{"spec": {"containers": [{"name": "worker", ...}]}}'
        )


def _parse(group: type[_Group], values: dict[str, Any], name: str) -> _Group:
    known = [one.name for one in fields(group)]
    for key in values:
        if key not in known:
            raise ConfigError(f"{name} has no {key!r} for Kubernetes; {suggest(key, known)}")
    given = {key: value for key, value in values.items() if value is not None}
    parsed = with_declared_types(group(**given), f"{name}.")
    check_ranges(parsed, f"{name}.")
    return parsed
