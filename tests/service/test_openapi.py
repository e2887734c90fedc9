"""Requests generated from the OpenAPI document get no 500, and only responses that it describes."""

import subprocess
import sys
from pathlib import Path

from support.jobs import make_random_hits, submit_hits
from support.service import make_environment

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def test_no_request_gets_a_500(service, tmp_path):
    job = submit_hits(service, make_random_hits(100))
    job.wait()
    # Reading routes get a real job, or they would always respond with 404.
    (tmp_path / "schemathesis.toml").write_text(
        f'[[operations]]\ninclude-method = "GET"\nparameters = {{ "path.id" = "{job.id}" }}\n'
    )
    options = ["--checks", CHECKS, "--phases", "fuzzing", "--max-examples", "25", "--seed", "1"]
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{service.url}/openapi.json", *options]
    completed = subprocess.run(
        [*command, "--suppress-health-check", "all", "--request-timeout", "200", "--no-shrink"],
        cwd=tmp_path,
        env=make_environment() | {"NO_PROXY": "*"},
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stdout + completed.stderr
    assert not [record for record in service.process.read_log_records() if "traceback" in record]
