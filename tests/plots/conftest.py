import pytest

import hitmill
from hitmill.simulate import pixels, tpc
from hitmill.simulate.examples import simulate_radiograph


@pytest.fixture
def small_chunks(monkeypatch):
    """Make small inputs cross many chunk and page boundaries."""
    for module in ("columns", "plot_data"):
        monkeypatch.setattr(f"hitmill.plots.{module}.CHUNK_ROWS", 97)
    for module in ("paging", "builder"):
        monkeypatch.setattr(f"hitmill.plots.{module}.PAGE_HITS", 150)
        monkeypatch.setattr(f"hitmill.plots.{module}.PAGE_VIEWS", 7)


@pytest.fixture(scope="session")
def telescope():
    return hitmill.cluster(pixels.generate("telescope", 1, 400))


@pytest.fixture(scope="session")
def radiograph(tmp_path_factory):
    name, content = simulate_radiograph()
    path = tmp_path_factory.mktemp("radiograph") / name
    path.write_bytes(content)
    return hitmill.cluster(path)


@pytest.fixture(scope="session")
def digits():
    return tpc.simulate(3, tpc.Config(events=2, tracks=300, sectors=[0, 5], time_bins=600))
