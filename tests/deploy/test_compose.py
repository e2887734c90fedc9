"""The compose files, as ``docker-compose config`` reads them, and their commands run as processes."""

import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

import httpx
import pytest
import redis

from support.containers import ROOT, Container, Image, read_image, wait_until_healthy
from support.tools import require_program, skip_unavailable

MAIN, HUB, NODE = "docker-compose.yml", "deploy/compose.hub.yml", "deploy/compose.node.yml"
NODE_SETTINGS = {"REDIS_HOST": "hub.example", "REDIS_PASSWORD": "abc", "BLOB_URL": "s3://hits"}


def run_compose_config(directory, *files, **settings):
    """Copy the files to a checkout of their own, with ``settings`` in .env, and let compose read them."""
    compose = require_program("docker-compose")
    if subprocess.check_output([compose, "version", "--short"], text=True).startswith("1."):
        skip_unavailable("docker-compose is version 1, which cannot read these files")
    (directory / "deploy").mkdir(parents=True, exist_ok=True)
    for file in files:
        shutil.copy(ROOT / file, directory / file)
    if settings:
        lines = [f"{name}={value}\n" for name, value in settings.items()]
        (directory / files[0]).with_name(".env").write_text("".join(lines))
    command = [compose, *(f"--file={file}" for file in files), "--profile=gpu", "config", "--format=json"]
    return subprocess.run(
        command, cwd=directory, env={"PATH": os.environ["PATH"]}, capture_output=True, text=True
    )


def load_services(directory, *files, **settings):
    result = run_compose_config(directory, *files, **settings)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout.replace("$$", "$"))["services"]


def get_image(service):
    return read_image(service["build"]["target"]) if "build" in service else Image()


def create_container(service, host, project="hub"):
    image = get_image(service)
    mounts = {
        volume["target"]: volume["source"]
        if volume["type"] == "bind"
        else host.create_volume(f"{project}-{volume['source']}")
        for volume in service["volumes"]
    }
    kind, *check = service.get("healthcheck", {}).get("test", [None])
    return Container(
        image,
        (service.get("entrypoint") or image.entrypoint) + service["command"],
        service.get("environment", {}),
        mounts,
        ["sh", "-c", *check] if kind == "CMD-SHELL" else check,
    )


def start_services(host, services, *names):
    """Start these services, each after those that it depends on. Return the processes of each service."""
    require_program("openssl")
    running = {}

    def start_service(name):
        for other, dependency in services[name].get("depends_on", {}).items():
            if other not in running:
                start_service(other)
            if dependency["condition"] == "service_healthy":
                wait_until_healthy(running[other][0])
            else:
                assert running[other][0].wait() == 0, running[other][0].read_log()
        running.setdefault(name, []).append(host.start(create_container(services[name], host)))

    for name in names:
        start_service(name)
    return running


def stop_processes(*processes):
    for process in processes:
        process.popen.terminate()
    # Uvicorn shuts down cleanly, and then exits with the signal that it was sent.
    assert {process.wait() for process in processes} <= {0, -signal.SIGTERM}


@pytest.fixture(scope="module")
def main_services(tmp_path_factory):
    return load_services(tmp_path_factory.mktemp("main"), MAIN)


@pytest.fixture(scope="module")
def all_services(tmp_path_factory):
    hub = load_services(tmp_path_factory.mktemp("hub"), MAIN, HUB, REDIS_HOST="hub.example")
    node = load_services(tmp_path_factory.mktemp("node"), NODE, **NODE_SETTINGS)
    return hub | {"node": node["gpu-worker"]}


def test_default_deployment_requires_credentials_runs_a_job_and_persists_it(
    main_services, host, hits, clusters
):
    running = start_services(host, main_services, "api", "worker", "worker")
    api, workers = running["api"][0], running["worker"]
    token = api.wait_for_log(r"token.* is (\S+)")[1]
    service = host.connect(api, token)
    service.wait_for_workers(2)
    assert api.is_healthy()
    assert workers[0].is_healthy()

    job = service.client.submit(hits)
    assert job.result().clusters.equals(clusters)
    assert (host.create_volume("hub-blobs") / job.id).is_dir()

    assert httpx.get(f"{service.url}/v1/jobs", trust_env=False).status_code == 401
    with redis.Redis(port=host.ports["6379"]) as anonymous, pytest.raises(redis.AuthenticationError):
        anonymous.ping()
    password = (host.create_volume("hub-secrets") / "redis-password").read_text().strip()
    assert len(password) == 64
    with redis.Redis(port=host.ports["6379"], password=password) as authenticated:
        assert authenticated.config_get("appendonly", "appendfsync", "maxmemory", "maxmemory-policy") == {
            "appendonly": "yes",
            "appendfsync": "always",
            "maxmemory": str(4 * 2**30),
            "maxmemory-policy": "noeviction",
        }

    stop_processes(*workers)
    assert not workers[0].is_healthy()
    running["redis"][0].kill()
    assert not running["redis"][0].is_healthy()
    assert not api.is_healthy()
    stop_processes(api)

    # New containers on the old volumes, as after `docker compose down`.
    restarted = host.connect(start_services(host, main_services, "api")["api"][0], token)
    assert restarted.client.job(job.id).result().clusters.equals(clusters)
    assert (host.create_volume("hub-secrets") / "redis-password").read_text().strip() == password


def test_node_joins_the_hub_over_tls(tmp_path, host, hits, clusters):
    shared = {"REDIS_HOST": "127.0.0.1", "BLOB_URL": "/blobs", "BLOB_FOLDER": host.create_volume("nfs")}
    hub = load_services(tmp_path / "hub", MAIN, HUB, HITMILL_API_TOKEN="chosen", **shared)
    service = host.connect(start_services(host, hub, "api")["api"][0], "chosen")

    password = (host.create_volume("hub-secrets") / "redis-password").read_text().strip()
    node = load_services(tmp_path / "node", NODE, REDIS_PASSWORD=password, HITMILL_DEVICE="cpu", **shared)
    shutil.copy(host.create_volume("hub-tls") / "redis.crt", tmp_path / "node/deploy")
    wait_until_healthy(host.start(create_container(node["gpu-worker"], host, "node")))
    assert service.client.cluster(hits).clusters.equals(clusters)


def test_certificate_is_generated_once_for_each_name(all_services, host):
    def generate_certificate(name):
        start_services(host, {"job": all_services["certificate"] | {"environment": {"NAME": name}}}, "job")[
            "job"
        ][0].wait()
        command = [
            require_program("openssl"),
            "x509",
            "-noout",
            "-text",
            "-in",
            host.create_volume("hub-tls") / "redis.crt",
        ]
        return subprocess.check_output(command, text=True)

    first = generate_certificate("hub.example")
    assert "DNS:hub.example" in first
    assert generate_certificate("hub.example") == first
    assert "DNS:2nd.example" in generate_certificate("2nd.example")


@pytest.mark.parametrize("missing", NODE_SETTINGS)
def test_node_names_a_missing_setting(tmp_path, missing):
    result = run_compose_config(tmp_path, NODE, **NODE_SETTINGS | {missing: ""})
    assert result.returncode != 0
    assert missing in result.stderr


def test_only_the_api_is_published_and_only_on_loopback(main_services):
    ports = {
        name: [port["host_ip"] for port in service["ports"]]
        for name, service in main_services.items()
        if "ports" in service
    }
    assert ports == {"api": ["127.0.0.1"]}


def test_hub_publishes_redis_only_with_tls_and_hides_the_key(all_services):
    assert [port["target"] for port in all_services["redis"]["ports"]] == [6380]
    mounting_services = {
        name for name, service in all_services.items() if "tls" in [v["source"] for v in service["volumes"]]
    }
    assert mounting_services == {"certificate", "redis"}


def test_only_gpu_workers_need_a_gpu(main_services):
    assert {name for name, service in main_services.items() if "deploy" in service} == {"gpu-worker"}
    assert {
        name: service["profiles"] for name, service in main_services.items() if "profiles" in service
    } == {"gpu-worker": ["gpu"]}


def test_no_container_is_root_and_each_may_write_to_its_volumes(all_services):
    for name, service in all_services.items():
        image = get_image(service)
        assert service.get("user", image.user) in ("redis", "10001:10001"), name
        assert service["cap_drop"] == ["ALL"], name
        written = {volume["target"] for volume in service["volumes"] if not volume.get("read_only")}
        assert written <= set(image.directories or ["/data"]), name


@pytest.mark.parametrize("name", ["worker", "gpu-worker", "node"])
def test_workers_scale_restart_and_keep_their_caches(all_services, name):
    worker = all_services[name]
    assert not {"container_name", "hostname", "ports"} & set(worker)
    assert (worker["restart"], worker["stop_grace_period"]) == ("unless-stopped", "5m0s")
    assert worker["healthcheck"] == all_services["worker"]["healthcheck"]
    volumes = [volume["target"] for volume in worker["volumes"] if volume["type"] == "volume"]
    for variable in ("NUMBA_CACHE_DIR", "CUPY_CACHE_DIR", "HITMILL_TUNING_DIR", "HITMILL_GPU_LOCK_DIR"):
        assert any(map(Path(get_image(worker).env[variable]).is_relative_to, volumes)), variable


@pytest.mark.parametrize("name", ["gpu-worker", "node"])
def test_gpu_workers_see_all_gpus_and_never_fall_back_to_the_cpu(all_services, name):
    worker = all_services[name]
    (gpus,) = worker["deploy"]["resources"]["reservations"]["devices"]
    assert gpus == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert (get_image(worker).env | worker["environment"])["HITMILL_DEVICE"] == "gpu"


def test_every_image_is_built_from_the_checkouts_root(tmp_path):
    hub = load_services(tmp_path, MAIN, HUB, REDIS_HOST="hub.example")
    node = load_services(tmp_path, NODE, **NODE_SETTINGS)
    builds = [service["build"] for service in (*hub.values(), *node.values()) if "build" in service]
    assert {(build["context"], build["dockerfile"]) for build in builds} == {(str(tmp_path), "Dockerfile")}
