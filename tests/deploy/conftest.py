import pytest

import hitmill
from hitmill.simulate.pixels import generate
from support.containers import Host
from support.tools import require_program


@pytest.fixture
def host(tmp_path):
    require_program("redis-server")
    require_program("redis-cli")
    with Host(tmp_path) as host:
        yield host


@pytest.fixture(scope="session")
def hits():
    """Too large for Redis, so that they go through the blob store."""
    return generate("cms_pu50", 0, 2)


@pytest.fixture(scope="session")
def clusters(hits):
    return hitmill.cluster(hits, device="cpu").clusters
