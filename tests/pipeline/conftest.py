from pathlib import Path

import pytest

from hitmill.detectors.pixel.detector import PixelDetector
from hitmill.detectors.tpc.detector import TpcDetector
from support.batches import set_batch_rows  # noqa: F401


@pytest.fixture
def batches(monkeypatch):
    """The batches that a detector has received, other than a whole input."""
    received = []
    for detector_class in (PixelDetector, TpcDetector):

        def record_batch(self, batch, *arguments, cluster_batch=detector_class.cluster_batch):
            if batch.boundaries:
                received.append(batch)
            return cluster_batch(self, batch, *arguments)

        monkeypatch.setattr(detector_class, "cluster_batch", record_batch)
    return received


@pytest.fixture
def gpu(target):
    """``target``, for only those targets that run the GPU code."""
    return target


def pytest_collection_modifyitems(items):
    gpu_items = [
        item for item in items if item.path.parent == Path(__file__).parent and "gpu" in item.fixturenames
    ]
    for item in gpu_items:
        if item.callspec.params["target"].startswith("cpu"):
            items.remove(item)
