"""The scripts of the README, run on a clean copy of the checkout."""

import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import psutil
import pytest

from support.containers import ROOT
from support.service import Process, has_exited, make_environment, wait_until
from support.tools import require_program


@pytest.fixture
def clean_copy(tmp_path):
    """The files that a clone has: no .venv and no .tools. The path contains a space."""
    patterns = [line.strip("/") for line in (ROOT / ".gitignore").read_text().split()]
    ignore = shutil.ignore_patterns(".git", *patterns)
    return shutil.copytree(ROOT, tmp_path / "a checkout", symlinks=True, ignore=ignore)


@pytest.fixture
def bare_environment(tmp_path):
    """An environment with no package manager and none of the programs that the scripts install."""
    (tmp_path / "bin").mkdir()
    for name in ("awk", "bash", "dirname", "grep", "head", "id", "uname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return {"PATH": str(tmp_path / "bin")}


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def run_command(*command, env):
    return subprocess.run(command, env=env, capture_output=True, text=True)


def make_user_environment(bin_directory):
    """The environment without this virtual environment, and with a uv that fails as a pyenv shim does."""
    write_script(bin_directory / "uv", "exit 127")
    env = make_environment()
    directories = [entry for entry in env["PATH"].split(os.pathsep) if Path(entry) != Path(sys.prefix, "bin")]
    env["PATH"] = os.pathsep.join([str(bin_directory), *directories])
    return {name: value for name, value in env.items() if name not in ("VIRTUAL_ENV", "PYTHONPATH")}


def test_first_readme_command_installs_everything_and_runs_a_job(clean_copy, tmp_path):
    require_program("redis-server", "valkey-server")
    script = clean_copy / re.search(r"^(scripts/\w+)", (ROOT / "README.md").read_text(), re.MULTILINE)[1]
    env = make_user_environment(tmp_path / "bin")
    settings = {"HITMILL_PORT": "0", "HITMILL_DATA_DIR": str(tmp_path / "data")}
    serve = Process([script, "--workers", 1], tmp_path / "log", env | settings)
    try:
        url = serve.wait_for_log(r"The dashboard is at (\S+)/ |batch failed")[1]
        assert url, serve.read_log()
        totals = httpx.get(f"{url}/v1/totals", trust_env=False).json()
        assert totals["succeeded"] == 1
        printed = [line.split() for line in serve.read_log().splitlines()]
        assert ["hits_in", f"{totals['hits_in']:,}"] in printed
        assert ["clusters", f"{totals['clusters']:,}"] in printed

        descendants = psutil.Process(serve.pid).children(recursive=True)
        serve.signal_group(signal.SIGINT)
        assert serve.wait() == 0
        wait_until(lambda: all(map(has_exited, descendants)), "every process to exit", 20)
        assert "Traceback" not in serve.read_log()
    finally:
        serve.kill()

    code = "import hitmill, sys; print('%d.%d' % sys.version_info[:2], hitmill.__file__)"
    version = (ROOT / ".python-version").read_text().strip()
    imported = run_command(clean_copy / ".venv/bin/python", "-P", "-c", code, env=env)
    assert imported.stdout == f"{version} {clean_copy}/src/hitmill/__init__.py\n"

    # A second run needs no network, installs nothing, and exits with the service's status.
    rerun = run_command(script, "--port", "-1", env=env | {"UV_OFFLINE": "1", "UV_NO_CACHE": "1"})
    assert (rerun.returncode, rerun.stdout) == (2, "")
    assert "HITMILL_PORT" in rerun.stderr
    assert not re.search("installing|creating", rerun.stderr)
    shutil.rmtree(clean_copy / ".venv")  # About 1 GB where uv cannot link to its cache.


def test_serve_names_the_package_of_a_missing_program(clean_copy, bare_environment):
    result = run_command(clean_copy / "scripts/serve", env=bare_environment)
    assert result.returncode == 1
    assert "could not install redis-server" in result.stderr
    assert "homebrew's redis" in result.stderr
    assert "HITMILL_REDIS_URL" in result.stderr


def test_setup_names_the_python_that_uv_cannot_provide(clean_copy, bare_environment, tmp_path):
    write_script(tmp_path / "bin/uv", 'test "$1" = --version && echo uv 0.14.1')
    result = run_command(clean_copy / "scripts/setup", env=bare_environment)
    assert result.returncode == 1
    assert "could not find or download Python 3.14" in result.stderr


def test_missing_program_stops_ci_but_not_a_user(clean_copy, bare_environment):
    write_script(clean_copy / "scripts/setup", "")
    write_script(clean_copy / ".venv/bin/python", 'echo "$@"')
    script = clean_copy / "scripts/test"
    assert run_command(script, env=bare_environment | {"CI": "true"}).returncode == 1
    result = run_command(script, env=bare_environment)
    assert result.returncode == 0
    assert "-m pytest" in result.stdout
    assert "conda-forge's seaweedfs" in result.stderr


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail), ("", pytest.skip)])
def test_require_program_fails_in_ci_and_skips_elsewhere(monkeypatch, ci, outcome):
    monkeypatch.setenv("CI", ci)
    with pytest.raises(BaseException, match="no-such-program") as raised:
        require_program("no-such-program")
    assert raised.type is outcome.Exception


def test_shellcheck_passes():
    scripts = [path for path in (ROOT / "scripts").iterdir() if path.is_file() and path.suffix != ".py"]
    command = [require_program("shellcheck"), "--source-path=SCRIPTDIR", ".ci/run", *scripts]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
