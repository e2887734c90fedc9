"""Installs outside the checkout: from a Git URL, and read-only from a wheel of an image's build context."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from contextlib import ExitStack, closing

import pyarrow.parquet as pq
import pytest

from support.containers import ROOT
from support.service import Endpoint, Process, make_environment
from support.tools import require_program


def list_files(directory):
    """Return the relative paths under ``directory``, following the links of src/hitmill, without bytecode."""
    paths = (parent / name for parent, _, names in directory.walk(follow_symlinks=True) for name in names)
    return {path.relative_to(directory).as_posix() for path in paths if "__pycache__" not in path.parts}


def run_uv(*arguments):
    subprocess.run([require_program("uv"), "--quiet", "--offline", *arguments], cwd=ROOT, check=True)


def copy_build_context(context):
    context.mkdir()
    for line in (ROOT / ".dockerignore").read_text().splitlines():
        if line.startswith("!") and (source := ROOT / line[1:]).is_dir():
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(source, context / source.name, symlinks=True, ignore=skipped)
        elif line.startswith("!"):
            shutil.copy(source, context)
    return context


def build_wheel(directory):
    context = copy_build_context(directory / "context")
    run_uv("build", "--wheel", "--no-build-isolation", "--python", sys.executable, "-o", directory, context)
    return next(directory.glob("hitmill-*.whl"))


def install_package(source, prefix):
    """Install a wheel or a URL, and return the package's directory.

    The dependencies and the build backend come from the environment of the tests.
    """
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    options = ["--no-deps", "--no-cache", "--no-build-isolation", "--python", prefix / "bin/python"]
    run_uv("pip", "install", *options, source)
    return packages / "hitmill"


@pytest.fixture
def package(tmp_path):
    package = install_package(build_wheel(tmp_path), tmp_path / "venv")
    subprocess.run(["chmod", "-R", "a-w", package], check=True)
    yield package
    subprocess.run(["chmod", "-R", "u+w", package], check=True)


def test_wheel_contains_exactly_the_package(tmp_path):
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == {f"hitmill/{name}" for name in list_files(ROOT / "src/hitmill")}


def test_git_url_installs_the_same_files_as_the_wheel(tmp_path):
    git = [require_program("git"), "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    repository = copy_build_context(tmp_path / "repository")
    shutil.copy(ROOT / ".gitignore", repository)
    for arguments in ["init", "--quiet"], ["add", "--all"], ["commit", "--quiet", "--message", "Snapshot"]:
        subprocess.run([*git, *arguments], cwd=repository, check=True)
    package = install_package(f"git+{repository.as_uri()}", tmp_path / "venv")
    assert list_files(package) == list_files(ROOT / "src/hitmill")
    subprocess.run([tmp_path / "venv/bin/hitmill", "--version"], cwd=tmp_path, check=True)


def test_command_service_and_dashboard_work_from_a_read_only_install(
    package, tmp_path, monkeypatch, hits, clusters
):
    require_program("redis-server", "valkey-server")
    monkeypatch.chdir(tmp_path)
    env = make_environment(data_dir=tmp_path / "data")
    env.pop("PYTHONPATH", None)
    # Root can write to any directory unless it drops its capabilities.
    as_user = (
        [require_program("setpriv"), "--bounding-set=-all", "--inh-caps=-all"] if os.geteuid() == 0 else []
    )
    hitmill = [*as_user, tmp_path / "venv/bin/hitmill"]

    pq.write_table(hits, "hits.parquet")
    subprocess.run([*hitmill, "cluster", "hits.parquet", "-o", "clusters.parquet"], env=env, check=True)
    assert pq.read_table("clusters.parquet").equals(clusters)
    command = [*hitmill, "cluster", "hits.parquet", "-o", "again.parquet"]
    rerun = subprocess.run(command, env=env, check=True, capture_output=True, text=True)
    assert "compiling" not in rerun.stderr, "the kernels were not cached outside the package"

    with ExitStack() as stack:
        serve = Process([*hitmill, "serve", "--port", 0, "--workers", 1], tmp_path / "serve.log", env)
        stack.callback(serve.kill)
        service = stack.enter_context(closing(Endpoint(serve)))
        service.wait_for_workers(1)
        assert service.client.cluster(hits).clusters.equals(clusters)

        assert service.http.get("/").headers["content-type"].startswith("text/html")
        static = package / "service/dashboard/static"
        names = list_files(static)
        assert "index.html" in names
        for name in names:
            assert service.http.get(f"/static/{name}").content == (static / name).read_bytes(), name
        serve.popen.terminate()
        assert serve.wait() == 0
    assert not list(package.rglob("__pycache__"))
