"""The options and the pod template. tests/clusters has the launcher against a real API server."""

import pytest

import rlmesh
from rlmesh.config.schema import ClusterConfig
from rlmesh.mesh.hosts import check_cluster
from rlmesh.mesh.kubernetes.options import parse_options
from rlmesh.mesh.kubernetes.template import pod_template


def spec_of(options, driver=None, **settings):
    return pod_template(ClusterConfig(**settings), parse_options(options), driver)["spec"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"imag": "a"}, "did you mean 'image'"),
        ({"lease_s": 0}, "cluster.options.lease_s=0.0 must be above 0"),
        ({"port": 70000}, "from 1 to 65535"),
        ({"volumes": {"my-claim": "/shared"}}, "must be an absolute path"),
        ({"image_spec": "a"}, 'must be {"image"'),
        ({"image_spec": {"image": "a", "resource": {}}}, "did you mean 'resources'"),
        ({"pod_template": "pod.yaml"}, 'must be {"spec"'),
        ({"pod_patch": {"spec": "a"}}, "pod_patch has the spec 'a'"),
        ({"pod_patch": {"spec": {"containers": {"name": "worker"}}}}, "pod_patch has the spec"),
        ({"image": "a", "pod_template": {}}, "both 'pod_template' and 'image'"),
        ({"image": "a", "label_selector": "a=b"}, "both 'label_selector' and 'image'"),
    ],
)
def test_a_bad_option_is_named_before_the_cluster_is_asked(options, message):
    with pytest.raises(rlmesh.ConfigError, match=message):
        check_cluster(ClusterConfig(launcher="kubernetes", options=options), num_hosts=1)


def test_an_image_spec_is_monarchs_object_or_its_fields():
    from monarch.job.kubernetes import ImageSpec

    fields = {"image": "a", "resources": {"nvidia.com/gpu": 4}, "enable_fuse": True}
    spec = spec_of({"image_spec": fields}, gpu="H100")
    assert spec == spec_of({"image_spec": ImageSpec(**fields)}, gpu="H100")
    (worker,) = spec["containers"]
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": "4"}
    assert worker["securityContext"] == {"privileged": True}
    assert [mount["mountPath"] for mount in worker["volumeMounts"]] == ["/dev/fuse", "/dev/shm"]


def test_a_patch_adds_to_named_lists_and_replaces_others():
    changes = {"name": "worker", "env": [{"name": "A", "value": "1"}], "startupProbe": None}
    changes |= {"command": ["mine"], "resources": {"limits": {"rdma/ib": 1}}}
    patch = {"spec": {"containers": [{"name": "sidecar"}, changes]}}
    worker, sidecar = spec_of({"image": "a", "pod_patch": patch}, gpu="MI300X")["containers"]
    assert sidecar == {"name": "sidecar"}
    assert [variable["name"] for variable in worker["env"]] == ["POD_IP", "MONARCH_PORT", "A"]
    assert worker["command"] == ["mine"]
    assert worker["resources"] == {"limits": {"amd.com/gpu": 8, "rdma/ib": 1}}
    assert "startupProbe" not in worker


def test_workers_get_the_drivers_image_user_and_volumes_but_not_its_token():
    paths = {"data": "/data", "token": "/var/run/secrets/kubernetes.io/serviceaccount"}
    mounts = [{"name": name, "mountPath": path} for name, path in paths.items()]
    driver = {
        "containers": [{"name": "driver", "image": "a", "volumeMounts": mounts}],
        "volumes": [{"name": name} for name in paths],
        "securityContext": {"runAsUser": 1000},
    }
    spec = spec_of({}, driver)
    assert spec["containers"][0]["image"] == "a"
    assert spec["securityContext"] == {"runAsUser": 1000}
    assert [volume["name"] for volume in spec["volumes"]] == ["data", "rlmesh-shm"]

    spec = spec_of({"image": "b", "volumes": {"/other": "claim"}}, driver)
    assert spec["containers"][0]["image"] == "b"
    assert [m["mountPath"] for m in spec["containers"][0]["volumeMounts"]] == ["/dev/shm", "/other"]
