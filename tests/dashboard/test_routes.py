import json
from contextlib import closing

import pytest

import hitmill
from hitmill.plots.builder import make_plots
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.settings import DETECTORS
from hitmill.simulate import pixels
from hitmill.store.jobs import Store
from support.browser import THREE_HITS, run_job
from support.figures import get_plot_data
from support.service import wait_until


@pytest.fixture(scope="module")
def hits():
    return pixels.generate("telescope", 0, 60)


@pytest.fixture
def job(site, hits):
    return site.client.submit(hits).wait()


def test_service_plots_equal_library_plots(site, hits, job):
    response = site.http.get(f"/v1/jobs/{job.id}/plots?wait=200")
    assert response.headers["content-encoding"] == "gzip"
    assert response.json() == json.loads(json.dumps(make_plots(get_plot_data(hitmill.cluster(hits)))))
    uncompressed = site.http.get(f"/v1/jobs/{job.id}/plots", headers={"Accept-Encoding": "identity"})
    assert "content-encoding" not in uncompressed.headers
    assert uncompressed.content == response.content


def test_plots_are_built_once_and_on_demand(site, job):
    def get_plot_task_keys():
        return site.processes.redis.redis.keys(f"*{job.id}.plots*")

    assert get_plot_task_keys() == []
    for _ in range(3):
        assert site.http.get(f"/v1/jobs/{job.id}/plots?wait=200").status_code == 200
    (task,) = get_plot_task_keys()
    assert site.processes.redis.redis.hget(task, "lease") == b"1"


def test_views_are_fetched_by_position(site, job):
    def get_views(query):
        return site.http.get(f"/v1/jobs/{job.id}/views?wait=200&{query}")

    assert get_views("event=41&module=2").json()["views"][0]["place"] == {"event": "41", "module": "2"}
    assert get_views("event=41&backwards=true").json()["views"][-1]["place"]["event"] == "41"
    assert get_views("event=one").status_code == 422
    unknown = get_views("sector=3")
    assert (unknown.status_code, "Use event, module" in unknown.json()["detail"]) == (422, True)


def test_only_a_succeeded_job_has_plots(site):
    failed = site.client.submit({"x": [1], "y": ["a"]}).wait()
    assert site.http.get(f"/v1/jobs/{failed.id}/plots").status_code == 409
    assert site.http.get(f"/v1/jobs/{'0' * 24}/plots").status_code == 404


@pytest.mark.parametrize("detector", DETECTORS)
def test_example_of_each_detector_clusters(site, detector):
    example = site.http.get("/v1/example", params={"detector": detector})
    job = site.http.post("/v1/jobs", params={"detector": detector}, content=example.content).json()
    assert site.client.job(job["id"]).wait().counters.clusters > 10_000


def test_page_has_csp_and_static_files_revalidate(site):
    assert "default-src 'none'; script-src 'self';" in site.http.get("/").headers["content-security-policy"]
    script = site.http.get("/static/plotly/plotly.min.js")
    assert (script.headers["content-encoding"], script.headers["cache-control"]) == ("gzip", "no-cache")
    assert "plotly.js v" in script.text[:100]
    assert site.http.get(script.url, headers={"If-None-Match": script.headers["etag"]}).status_code == 304
    assert site.http.get("/static/..%2Fassets.py").status_code == 404


def test_older_plots_are_served_if_the_input_is_gone(site):
    (source := site.source_directory / "deleted.csv").write_text(THREE_HITS)
    plotted, unplotted = (run_job(site, None, source=source) for _ in range(2))
    with closing(Store(Deployment(redis_url=site.processes.redis.url))) as store:
        arguments = {"version": 1, "hits_in": 3}
        wait_until(lambda: store.request_follow_up(plotted.id, "plots", arguments).state == "succeeded")
    source.unlink()
    assert site.http.get(f"/v1/jobs/{plotted.id}/plots?wait=200").json()["figures"][0]["name"] == "hit_map"
    assert "deleted.csv" in site.http.get(f"/v1/jobs/{unplotted.id}/plots?wait=200").json()["detail"]
