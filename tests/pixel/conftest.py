from functools import partial

import pytest

import hitmill


@pytest.fixture(autouse=True)
def disable_small_batches(request):
    """A test that patches the general stages must run them, however few its hits are."""
    with pytest.MonkeyPatch.context() as patch:
        if "monkeypatch" in request.fixturenames:
            patch.setattr("hitmill.kernels.pixel.small_batch.MAX_SMALL_ROWS", 0)
        yield


@pytest.fixture
def cluster(target):
    return partial(hitmill.cluster, device=target)
