"""A job's page, in Chromium against the real service."""

import gzip
import re
import subprocess
from pathlib import Path

import pyarrow.parquet as pq
from playwright.sync_api import expect

from hitmill.simulate import segments
from support.browser import (
    THREE_HITS,
    consume_errors,
    drop_file,
    find_overflowing_elements,
    get_button,
    get_region,
    open_job,
    run_job,
    wait_for_figures,
)
from support.service import make_environment


def test_long_values_stay_inside_their_cards(page, site):
    word, large_integer = "W" * 200, 2**53 - 1
    job = run_job(
        site,
        f"event,x,{word}\n0,1,1\n0,5,5\n",
        name=word,
        columns=f"y={word}",
        max_clusters=1,
        tag=word[:100],
    )
    failed = run_job(site, f"x,{word}\n1,1\n", name=word)

    def inflate_values(value, key=None):
        if isinstance(value, dict):
            return {name: inflate_values(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [inflate_values(item) for item in value]
        if key in ("name", "host", "worker", "device", "arch"):
            return word
        return large_integer if type(value) is int else value

    def inflate_response(route):
        response = route.fetch()
        if isinstance(body := response.json(), list):
            body = [worker | {"jobs": [job.id] * 2} for worker in body]
        route.fulfill(status=response.status, json=inflate_values(body))

    page.route(re.compile(r"/v1/(totals|workers|jobs|jobs/\w+)(\?.*)?$"), inflate_response)
    pages = {
        "": [".tile", ".jobs table", ".worker"],
        f"jobs/{job.id}": [".alarm table", "#plots[data-complete]"],
        f"jobs/{failed.id}": [".alarm", ".roles"],
        f"jobs/{word}": ["h1:text('No such job')"],
        "submit": [".field"],
        "api": [".stack table"],
    }
    for address, selectors in pages.items():
        page.goto(f"{site.url}/#/{address}")
        for selector in selectors:
            page.wait_for_selector(selector)
        if address == "submit":
            drop_file(page, word, THREE_HITS)
        page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        for width in (830, 320):
            page.set_viewport_size({"width": width, "height": 700})
            assert find_overflowing_elements(page) == [], f"{address} at {width} px"
    page.unroute_all(behavior="ignoreErrors")
    consume_errors(page, "status of 404")


def test_64_bit_event_id_is_not_rounded(page, site):
    event = str(2**63 - 1)
    open_job(page, site, run_job(site, THREE_HITS.replace("\n0,", f"\n{event},"), max_clusters=1))
    expect(page.locator(".alarm tbody td")).to_have_text(["max_clusters", event, "3", "1", "2"])
    expect(page.get_by_label("event", exact=True)).to_have_value(event)
    wait_for_figures(page)


def test_failed_job_shows_name_and_error_as_text(page, site):
    name = "<img src=x onerror=alert(1)>.csv"
    page.goto(f"{site.url}/#/submit")
    drop_file(page, name, "x,y\n1,<i>one</i>\n")
    get_button(page, "Cluster").click()
    expect(get_region(page, "The job failed")).to_contain_text("<i>one</i>")
    expect(get_region(page, "The job failed")).to_contain_text("The cause is in the file or the settings")
    expect(page.locator("h1")).to_have_text(name)
    assert page.locator("main img, main i").count() == 0
    page.get_by_role("link", name="Overview").click()
    expect(page.locator(".jobs tbody tr").first).to_contain_text(re.compile(f"{re.escape(name)}.*<i>one</i>"))
    assert page.locator("main img, main i").count() == 0


def test_running_job_shows_progress_and_can_be_cancelled_and_deleted(page, site):
    page.goto(f"{site.url}/#/submit")
    drop_file(page, "hold-me.csv", THREE_HITS)
    get_button(page, "Cluster").click()
    expect(page.locator("#status")).to_have_text("Running, 50%")
    get_button(page, "Cancel the job").press("Enter")
    expect(page.locator("#status")).to_contain_text("was cancelled")
    address = page.url
    page.once("dialog", lambda dialog: dialog.accept())
    get_button(page, "Delete").click()
    expect(page.locator("h1")).to_have_text("Overview")
    page.goto(address)
    expect(page.locator("h1")).to_have_text("No such job")
    consume_errors(page, "status of 404")


def test_binning_shows_progress(page, site):
    site.processes.release("hold-plots")
    job = run_job(site, name="hold-plots")
    (site.processes.directory / "hold-plots.released").unlink()
    open_job(page, site, job)
    expect(page.locator("#plots")).to_have_text("Binning the hits for the plots, 50%")
    site.processes.release("hold-plots")
    assert "hit_map" in wait_for_figures(page)


def test_curl_and_python_lines_repeat_job_with_special_characters(page, site, tmp_path, monkeypatch):
    name = """-it's "$(a)"; b,c.csv"""
    (tmp_path / name).write_text(THREE_HITS.replace("x,y", "it's,y"))
    job = run_job(
        site, (tmp_path / name).read_text(), name=name, reach_x=4, reach_y=4, shape="true", columns="x=it's"
    )
    expected = site.client.job(job.id).result().clusters
    assert len(expected) == 1
    open_job(page, site, job)
    wait_for_figures(page)
    curl, python = page.locator("pre").all_inner_texts()

    monkeypatch.chdir(tmp_path)
    subprocess.run(["bash", "-ec", curl], check=True, env=make_environment() | {"no_proxy": "*"})
    assert pq.read_table("clusters.parquet").equals(expected)
    exec(python, names := {})
    assert names["result"].clusters.equals(expected)


def test_resolve_job_offers_tracks_and_no_plots(page, site):
    job = site.client.submit_resolve(*segments.generate(0, 50)).wait()
    open_job(page, site, job)
    expect(page.locator(".heading")).to_contain_text(f"{job.counters.hits_in} segments to")
    expect(page.get_by_role("link", name="tracks as csv")).to_be_visible()
    expect(page.locator("pre").last).to_contain_text('"LINKS_FILE')
    assert site.http.get(f"/v1/jobs/{job.id}/plots").status_code == 404


def test_job_page_recovers_from_error_and_repeats_source_job(page, site):
    (source := site.source_directory / "run").write_text(THREE_HITS)
    job = run_job(site, None, source=source, format="csv")
    page.route(f"**/v1/jobs/{job.id}?*", lambda route: route.fulfill(status=500), times=1)
    open_job(page, site, job)
    expect(page.get_by_role("group", name="curl")).to_contain_text(
        re.compile("-X POST .*format=csv.*source=")
    )
    expect(page.get_by_role("group", name="Python")).to_contain_text(f'source="{source}"')
    expect(page.locator(".alarm")).to_have_count(0)
    consume_errors(page, "status of 500")


def test_job_page_shows_warnings_and_explains_stage_times(page, site):
    job = run_job(site)

    def add_fields(route):
        route.fulfill(
            json=route.fetch().json()
            | {
                "warnings": ["<b>3</b> lost packets"],
                "stages_s": {"read": 2, "link": 3},
                "run_s": 3.5,
                "queued_s": 60,
            }
        )

    page.route(f"**/v1/jobs/{job.id}?*", add_fields)
    open_job(page, site, job)
    expect(get_region(page, "Warnings")).to_contain_text("<b>3</b> lost packets")
    stages = get_region(page, "Time per stage")
    expect(stages.locator("dt")).to_have_text(["read", "link"])
    expect(stages).to_contain_text(re.compile("sum to 5 s; the job ran for 3.5 s.*in parallel"))


def test_job_page_works_for_detector_without_plots(page, site):
    job = run_job(site)
    page.route(
        "**/plots?*", lambda route: route.fulfill(json={"settings": {}, "figures": [], "page": {"views": []}})
    )
    open_job(page, site, job)
    assert wait_for_figures(page) == []
    expect(page.locator("#plots")).to_have_text("There is nothing to plot.")
    expect(page.get_by_role("link", name="clusters as csv")).to_be_visible()


def test_plots_of_format_version_1_are_drawn(page, site):
    stored = gzip.decompress(
        Path(__file__).with_name("data").joinpath("plots-version-1.json.gz").read_bytes()
    )
    page.route("**/plots?*", lambda route: route.fulfill(body=stored, content_type="application/json"))
    open_job(page, site, run_job(site))
    assert wait_for_figures(page) == ["hit_map", "view", "centroid_map", "size", "per_event"]
    get_button(page, "Next").click()
    expect(page.get_by_label("event", exact=True)).to_have_value("1")
