"""The service ignores a variable that it does not know, so a misspelt one would go unnoticed."""

import re

from hitmill.schemas.deployment import PREFIX, Deployment
from support.containers import ROOT

MANUAL = ROOT / "docs/settings.md"
KNOWN_VARIABLES = {PREFIX + name.upper() for name in Deployment.model_fields} | {
    name
    for path in (ROOT / "src/hitmill").rglob("*.py")
    for name in re.findall(r'environ\.get\("(HITMILL_\w+)', path.read_text())
}


def find_variables(*paths):
    return {name for path in paths for name in re.findall(r"HITMILL_[A-Z0-9_]+", path.read_text())}


def test_deployment_files_set_only_variables_that_the_code_reads():
    files = [ROOT / "Dockerfile", ROOT / "docker-compose.yml", *(ROOT / "deploy").rglob("*.y*ml")]
    assert {"HITMILL_REDIS_URL"} <= find_variables(*files) <= KNOWN_VARIABLES


def test_manual_lists_exactly_the_known_variables():
    assert find_variables(MANUAL) == KNOWN_VARIABLES
