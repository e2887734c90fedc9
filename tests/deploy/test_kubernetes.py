"""The manifests, as kustomize builds them, and their pods' commands run as processes."""

import os
import re
import subprocess
from functools import reduce
from urllib.parse import urlsplit

import pytest
import yaml

from support.containers import ROOT, Container, Image, read_image, wait_until_healthy
from support.service import wait_until
from support.tools import require_program

SECRET = {"redis-password": "p@ss/argument: #1", "api-token": "the-token"}


@pytest.fixture(scope="module")
def objects():
    """Each object under its kind and name."""
    result = subprocess.run(
        [require_program("kustomize"), "build", ROOT / "deploy/kubernetes"], capture_output=True
    )
    assert (result.returncode, result.stderr) == (0, b"")
    return {(entry["kind"], entry["metadata"]["name"]): entry for entry in yaml.safe_load_all(result.stdout)}


@pytest.fixture(scope="module")
def pods(objects):
    return {
        name: entry["spec"]["template"]
        for (kind, name), entry in objects.items()
        if kind in ("Deployment", "StatefulSet")
    }


def create_container(pod, objects, host, **overrides):
    (spec,) = pod["spec"]["containers"]
    name, _, tag = spec["image"].partition(":")
    image = Image() if name == "redis" else read_image(tag)
    env = {}
    for source in spec.get("envFrom", []):
        env |= objects["ConfigMap", source["configMapRef"]["name"]]["data"]
    env |= {entry["name"]: SECRET[entry["valueFrom"]["secretKeyRef"]["key"]] for entry in spec.get("env", [])}
    for volume in pod["spec"].get("volumes", []):
        for item in volume.get("secret", {}).get("items", []):
            (host.create_volume(volume["name"]) / item["path"]).write_text(SECRET[item["key"]])
    command = spec.get("command", image.entrypoint) + spec["args"]
    probe = spec.get("readinessProbe") or spec["livenessProbe"]
    return Container(
        image,
        [re.sub(r"\$\((\w+)\)", lambda match: env[match[1]], argument) for argument in command],
        env | overrides,
        {entry["mountPath"]: host.create_volume(entry["name"]) for entry in spec["volumeMounts"]},
        probe.get("exec", {}).get("command"),
    )


def test_pods_run_a_job_and_the_scaler_sees_it_queued(objects, pods, host, hits, clusters):
    wait_until_healthy(host.start(create_container(pods["redis"], objects, host)))
    api = host.start(create_container(pods["api"], objects, host))
    (reference,) = objects["TriggerAuthentication", "api-token"]["spec"]["secretTargetRef"]
    service = host.connect(api, SECRET[reference["key"]])
    for name in ("startupProbe", "livenessProbe", "readinessProbe"):
        path = pods["api"]["spec"]["containers"][0][name]["httpGet"]["path"]
        assert service.http.get(path, headers={"Authorization": ""}).status_code == 200

    def read_scaler_metrics():
        triggers = [entry["metadata"] for entry in objects["ScaledObject", "worker"]["spec"]["triggers"]]
        responses = [service.http.get(urlsplit(entry["url"]).path).json() for entry in triggers]
        key_paths = [entry["valueLocation"].split(".") for entry in triggers]
        return [
            reduce(dict.__getitem__, key_path, response)
            for key_path, response in zip(key_paths, responses, strict=True)
        ]

    job = service.client.submit(hits)
    assert read_scaler_metrics() == [1, 0, 0]
    service.client.submit(hits[:100])
    assert read_scaler_metrics() == [1, 1, 0]
    worker = host.start(create_container(pods["worker"], objects, host, HITMILL_DEVICE="cpu"))
    assert job.result().clusters.equals(clusters)
    assert (host.create_volume("shared") / "blobs" / job.id).is_dir()
    wait_until(lambda: read_scaler_metrics() == [0, 0, 0], "empty queues")
    assert worker.is_healthy()


def test_worker_has_one_gpu_and_the_scaler_alone_counts_them(objects, pods):
    (worker,) = pods["worker"]["spec"]["containers"]
    assert worker["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert worker["image"].endswith(":cuda")
    target = objects["ScaledObject", "worker"]["spec"]["scaleTargetRef"]["name"]
    assert "replicas" not in objects["Deployment", target]["spec"]


def test_scaler_asks_the_apis_service(objects):
    api = objects["Service", "api"]
    address = f"api.{api['metadata']['namespace']}.svc:{api['spec']['ports'][0]['port']}"
    for trigger in objects["ScaledObject", "worker"]["spec"]["triggers"]:
        assert urlsplit(trigger["metadata"]["url"]).netloc == address
        assert ("TriggerAuthentication", trigger["authenticationRef"]["name"]) in objects


def select_pods(pods, labels):
    return {name for name, pod in pods.items() if labels.items() <= pod["metadata"]["labels"].items()}


@pytest.mark.parametrize("name", ["api", "redis"])
def test_service_targets_a_port_of_its_own_pods(objects, pods, name):
    service = objects["Service", name]["spec"]
    assert select_pods(pods, service["selector"]) == {name}
    (container,) = pods[name]["spec"]["containers"]
    assert [port["targetPort"] for port in service["ports"]] == [port["name"] for port in container["ports"]]


def test_only_our_pods_reach_redis(objects, pods):
    policy = objects["NetworkPolicy", "redis"]["spec"]
    assert select_pods(pods, policy["podSelector"]["matchLabels"]) == {"redis"}
    ((allowed,),) = [rule["from"] for rule in policy["ingress"]]
    assert select_pods(pods, allowed["podSelector"]["matchLabels"]) >= {"api", "worker"}


def test_no_long_running_pod_is_root_and_no_secret_has_a_default(objects, pods):
    assert set(pods) == {"api", "redis", "worker"}
    for pod in pods.values():
        assert pod["spec"]["securityContext"]["runAsNonRoot"] is True
        assert pod["spec"]["containers"][0]["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert pod["spec"]["enableServiceLinks"] is False
    assert "Secret" not in [kind for kind, _ in objects]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a process as another user")
@pytest.mark.parametrize(("mode", "expected_owner"), [(0o755, 10001), (0o700, 10001), (0o777, 0)])
def test_job_makes_a_volume_without_fsgroup_writable(objects, pods, tmp_path, mode, expected_owner):
    (volume := tmp_path / "shared").mkdir()
    volume.chmod(mode)
    user_id = pods["api"]["spec"]["securityContext"]["runAsUser"]

    def is_writable_by_pods(name):
        command = ["mkdir", name]
        options = {"user": user_id, "group": user_id, "extra_groups": [], "capture_output": True}
        return subprocess.run(command, cwd=volume, **options).returncode == 0

    assert is_writable_by_pods("before") == (mode == 0o777)
    pod = objects["Job", "chown-shared-volume"]["spec"]["template"]["spec"]
    assert pod["volumes"][0] in pods["api"]["spec"]["volumes"]
    (container,) = pod["containers"]
    assert container["image"] == pods["api"]["spec"]["containers"][0]["image"]
    (mount,) = container["volumeMounts"]
    capabilities = "".join(
        f",+{name.lower()}" for name in container["securityContext"]["capabilities"]["add"]
    )
    command = [volume if argument == mount["mountPath"] else argument for argument in container["command"]]
    for _ in range(2):  # Every `kubectl apply` runs the Job again.
        setpriv = [require_program("setpriv"), f"--bounding-set=-all{capabilities}", "--inh-caps=-all"]
        subprocess.run([*setpriv, *command], check=True)
    assert is_writable_by_pods("after")
    assert volume.stat().st_uid == expected_owner
