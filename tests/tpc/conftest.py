from functools import partial

import pytest

import hitmill


@pytest.fixture
def cluster(target):
    """``hitmill.cluster`` for the TPC, on each target."""
    return partial(hitmill.cluster, detector="alice-tpc", device=target)
