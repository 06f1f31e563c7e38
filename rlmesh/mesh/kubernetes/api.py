"""Requests to the API server, in plain JSON and within one namespace."""

import json
import os
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kubernetes import client, config
from urllib3.exceptions import HTTPError
from yaml import YAMLError

from rlmesh.errors import ConfigError, RunError
from rlmesh.mesh.kubernetes.options import Options

_REQUEST_TIMEOUT_S = 20
_OWN_NAMESPACE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_GROUPS = {
    "events": "api/v1",
    "pods": "api/v1",
    "jobs": "apis/batch/v1",
    "monarchmeshes": "apis/monarch.pytorch.org/v1alpha1",
}


class ApiError(RunError):
    """A request has failed. `status` is HTTP's, and SERVICE_UNAVAILABLE if no answer came."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_pass(self) -> bool:
        return self.status >= 500 or self.status == HTTPStatus.TOO_MANY_REQUESTS


class Api:
    """A connection to the cluster that the options name. It changes no global setting."""

    def __init__(self, options: Options) -> None:
        settings = client.Configuration()
        try:
            own_namespace = _load_credentials(options, settings)
        except (config.ConfigException, OSError, YAMLError) as error:
            source = options.kubeconfig or "the default"
            raise ConfigError(
                f"cannot use cluster.options.kubeconfig ({source}): {error}"
            ) from None
        default = "default" if options.is_monarchs_job else own_namespace
        self.namespace = options.namespace or default
        self._client = client.ApiClient(settings)

    def close(self) -> None:
        self._client.close()

    def to_json(self, value: Any) -> Any:
        """Replace the client's objects, such as a `V1PodTemplateSpec`, with dicts."""
        return self._client.sanitize_for_serialization(value)

    def request(
        self, method: str, resource: str, name: str = "", body: Any = None, **query: str
    ) -> dict[str, Any]:
        """Return the server's answer, or raise ApiError with its explanation."""
        path = f"/{_GROUPS[resource]}/namespaces/{quote(self.namespace, safe='')}/{resource}"
        content = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = self._client.param_serialize(
            method,
            f"{path}/{quote(name, safe='')}" if name else path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content},
            body=body,
            auth_settings=["BearerToken"],
        )
        try:
            response = self._client.call_api(*request, _request_timeout=_REQUEST_TIMEOUT_S)
            text = response.read().decode(errors="replace")
        except (HTTPError, client.ApiException) as error:  # the latter is for TLS
            message = f"cannot reach Kubernetes at {self._client.configuration.host}: {error}"
            raise ApiError(message, HTTPStatus.SERVICE_UNAVAILABLE) from None
        if response.status < 300:
            return json.loads(text)
        cause = json.loads(text).get("message", text) if text.startswith("{") else text.strip()
        raise ApiError(f"Kubernetes refused {method} {path}: {cause}", response.status)


def _load_credentials(options: Options, settings: client.Configuration) -> str:
    """Fill in `settings` from a kubeconfig or the pod's service account. Return its namespace."""
    file = str(options.kubeconfig) if options.kubeconfig else os.environ.get("KUBECONFIG")
    if not file and options.context is None and "KUBERNETES_SERVICE_HOST" in os.environ:
        config.load_incluster_config(settings)
        return _OWN_NAMESPACE.read_text().strip()
    loader = config.kube_config.KubeConfigLoader(
        _read_kubeconfig(file or "~/.kube/config"), options.context, config_base_path=None
    )
    loader.load_and_set(settings)
    return loader.current_context["context"].get("namespace") or "default"


def _read_kubeconfig(file: str) -> Any:
    merged = config.kube_config.KubeConfigMerger(file).config
    if merged is None:
        raise FileNotFoundError(f"there is no file {file}")
    return merged
