import json
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from tests.conftest import require_dependency
from tests.support.namespace_cluster import ROOT

pytestmark = pytest.mark.cluster
KUBERNETES = "1.34"


@pytest.fixture(scope="module")
def secrets():
    return subprocess.check_output([sys.executable, "-m", "nasmith", "secrets"], text=True)


def run_compose_config(tmp_path, secrets, *files):
    """Run `docker-compose config` on `files`, which validates them against its schema."""
    require_dependency(shutil.which("docker-compose"), "docker-compose")
    (tmp_path / "env").write_text(secrets)
    files = [f"--file={ROOT}/docker/{name}.yaml" for name in ("compose", *files)]
    command = ["docker-compose", f"--env-file={tmp_path}/env", *files, "config", "--format=json"]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.fixture(scope="module")
def resources(tmp_path_factory, secrets):
    require_dependency(shutil.which("kustomize"), "kustomize")
    directory = shutil.copytree(ROOT / "k8s", tmp_path_factory.mktemp("deploy") / "k8s")
    (directory / "secrets.env").write_text(secrets)
    documents = yaml.safe_load_all(subprocess.check_output(["kustomize", "build", directory]))
    return {(item["kind"], item["metadata"]["name"]): item for item in documents}


def list_pod_templates(resources):
    ray = resources["RayCluster", "ray"]["spec"]
    owners = [item.get("spec", {}) for item in resources.values()] + [
        ray["headGroupSpec"],
        *ray["workerGroupSpecs"],
    ]
    return [owner["template"] for owner in owners if "template" in owner]


def test_compose_files_are_valid_and_have_no_default_secret(tmp_path, secrets):
    services = json.loads(run_compose_config(tmp_path, secrets, "compose.cuda").stdout)["services"]
    assert services["worker"]["build"]["target"] == "cuda"
    token = dict(line.split("=") for line in secrets.split())["token"]
    assert [name for name, service in services.items() if token in str(service)] == ["master"]
    for line in secrets.split():
        assert "run nasmith secrets" in run_compose_config(tmp_path, secrets.replace(line, "")).stderr


def test_manifests_match_kubernetes_schemas(resources):
    """Only the RayCluster's pod templates are validated, because no package has its schema."""
    templates = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "a"}, "template": pod}
        for pod in list_pod_templates(resources)
    ]
    core = [item for (kind, _), item in resources.items() if kind != "RayCluster"]
    assert len(templates) == 5
    for item in core + templates:
        kubernetes_validate.validate(item, KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**templates[0], "tempalte": {}}, KUBERNETES, strict=True)


def test_pods_have_limits_and_match_compose_services(resources, tmp_path, secrets):
    services, keys = (
        json.loads(run_compose_config(tmp_path, secrets).stdout)["services"],
        resources["Secret", "nasmith"]["data"],
    )
    for pod in list_pod_templates(resources):
        (container,) = pod["spec"]["containers"]
        assert pod["spec"]["securityContext"]["runAsNonRoot"] and container["resources"]["limits"]["memory"]
        assert container["image"] in ("nasmith:cpu", "nasmith:cuda", services["postgres"]["image"])
        env = {item["name"]: item for item in container.get("env", ())}
        assert all(e["valueFrom"]["secretKeyRef"]["key"] in keys for e in env.values() if "valueFrom" in e)
        if "command" in container:
            service = services[container["name"]]
            assert [argument.replace("ray-head-svc", "head") for argument in container["command"]] == service[
                "command"
            ]
            assert env.keys() - {"PASSWORD"} == service["environment"].keys() - {"NASMITH_HOME"}
    version = resources["RayCluster", "ray"]["spec"]["rayVersion"]
    assert f"ray=={version}" in (ROOT / "constraints.txt").read_text().split()
