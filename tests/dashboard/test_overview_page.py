"""The overview, the banners and the token dialog, in Chromium against the real service."""

import re
from contextlib import closing
from datetime import UTC, datetime

import pyarrow.parquet as pq
from playwright.sync_api import expect

from hitmill.devices.reports import describe_gpu
from hitmill.kernels.targets.geometry import KNOWN_GPUS
from hitmill.schemas.deployment import Deployment
from hitmill.schemas.jobs import Worker
from hitmill.store.jobs import Store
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
from support.proxy import run_prefix_proxy


def test_job_list_is_live_paged_and_filtered_and_keeps_focus(page, site):
    run_job(site, "x,y\n1,a\n", name="bad.csv")
    for index in range(16):
        run_job(site, name=f"run-{index}.csv")
    page.goto(site.url)
    names = page.locator(".jobs a.name")
    expect(names).to_have_text([f"run-{index}.csv" for index in range(15, 0, -1)])
    expect(get_region(page, "Hits per second").locator(".value")).to_have_text("0")
    names.first.focus()
    run_job(site, name="newest.csv")
    expect(names.first).to_have_text("newest.csv")
    expect(names.nth(1)).to_be_focused()
    expect(get_region(page, "Hits per second").locator(".value")).not_to_have_text("0")

    get_button(page, "Older").press("Enter")
    expect(names.first).to_have_text("run-1.csv")
    get_button(page, "Newer").press("Enter")
    expect(names.first).to_have_text("newest.csv")
    page.get_by_role("button", name="failed").press("Enter")
    expect(names.first).to_have_text("bad.csv")
    page.reload()
    expect(names.first).to_have_text("bad.csv")
    expect(get_region(page, "Workers and devices")).to_contain_text("Launch geometry1 thread")


def test_name_and_tag_filters_and_page_survive_deletion(page, site):
    for index in range(17):
        run_job(site, name=f"scan-{index}.csv", tag="a&b scan")
    run_job(site, name="untagged.csv")
    page.goto(site.url)
    names = page.locator(".jobs a.name")
    page.get_by_label("Filter by name").fill("scan-3.csv")
    expect(names).to_have_text(["scan-3.csv"])
    page.get_by_role("link", name="a&b scan").click()
    expect(page.get_by_label("Filter by tag")).to_have_value("a&b scan")
    expect(names.first).to_have_text("scan-16.csv")
    get_button(page, "Older").click()
    expect(names).to_have_text(["scan-1.csv", "scan-0.csv"])
    page.on("dialog", lambda dialog: dialog.accept())
    for expected in (["scan-0.csv"], [f"scan-{index}.csv" for index in range(16, 1, -1)]):
        names.first.click()
        get_button(page, "Delete").click()
        expect(names).to_have_text(expected)


def test_token_is_requested_and_sent_with_downloads(page, site, token_api):
    job = run_job(site)
    open_job(page, token_api, job)
    token = page.get_by_label("Token", exact=True)
    token.fill("пароль")
    token.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("keyboard layout")
    token.press("Escape")
    get_button(page, "Enter the token").click()
    expect(page.locator("#banner")).to_be_empty()
    token.fill("wrong")
    token.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("did not accept")
    token.fill("open-sesame")
    token.press("Enter")
    assert "hit_map" in wait_for_figures(page)
    with page.expect_download() as download:
        page.get_by_role("link", name="labels as csv").click()
    assert download.value.path().read_text().replace('"', "").split() == ["cluster", "0", "1", "2"]
    assert download.value.suggested_filename.endswith("labels.csv")
    expect(page.locator("#token-banner")).to_be_hidden()
    assert "open-sesame" not in page.content()
    consume_errors(page, "status of 401")


def test_docs_redirects_to_api_page(page, token_api):
    page.goto(f"{token_api.url}/docs")
    page.get_by_label("Token", exact=True).fill("open-sesame")
    page.keyboard.press("Enter")
    expect(get_region(page, "POST /v1/jobs")).to_contain_text("min_size")
    consume_errors(page, "status of 401")


def test_banner_reports_missing_worker_and_unavailable_service(page, processes):
    api = processes.start_api()
    page.goto(api.url)
    banner = page.locator("#banner")
    expect(banner).to_contain_text("No worker is alive")
    api.process.kill()
    expect(banner).to_contain_text("The service does not answer")
    api.process.start()
    expect(banner).to_contain_text("No worker is alive")
    consume_errors(page, "net::ERR_")


def test_error_cards_clear_when_service_recovers(page, site):
    job = run_job(site)
    page.route("**/plotly.min.js", lambda route: route.abort(), times=1)
    page.route("**/v1/jobs/*?cancel_only=*", lambda route: route.abort(), times=1)
    page.on("dialog", lambda dialog: dialog.accept())
    open_job(page, site, job)
    get_button(page, "Delete").click()
    expect(page.locator("main .alarm")).to_contain_text("The service does not answer")
    assert "hit_map" in wait_for_figures(page)
    expect(page.locator("main .alarm")).to_have_count(0)

    list_routes = re.compile(r"/v1/(workers|jobs\?.*)$")
    page.route(list_routes, lambda route: route.fulfill(status=500))
    page.get_by_role("link", name="Overview").click()
    expect(page.locator("p.alarm")).to_have_count(2)
    page.unroute(list_routes)
    expect(page.locator("p.alarm")).to_have_count(0)
    expect(page.locator(".worker")).to_have_count(1)
    consume_errors(page, "net::ERR_|status of 500")


def test_several_workers_show_their_gpu_geometry_and_jobs(page, processes):
    api, job_id = processes.start_api(), "a" * 24
    devices = [describe_gpu(properties, {}) for properties in list(KNOWN_GPUS.values())[:3]]
    with closing(Store(Deployment(redis_url=processes.redis.url, lease_s=600))) as store:
        for index, device in enumerate(devices):
            worker = Worker(
                name=f"gpu-{index}",
                host="node",
                pid=index,
                threads=None,
                device=device,
                started_at=datetime.now(UTC),
                jobs=[job_id] * (index == 1),
            )
            store.send_heartbeat(worker, [])  # What a worker with that GPU would report.
    page.goto(api.url)
    expect(get_region(page, "Workers").locator(".value")).to_have_text("3")
    for index, device in enumerate(devices):
        panel = page.locator(".worker", has_text=f"gpu-{index}")
        expect(panel).to_contain_text(f"{device.name} ({device.arch})Multiprocessors{device.compute_units},")
        panel.get_by_text(f"Launch geometry of {len(device.kernels)} kernels").press("Enter")
        assert panel.locator("tbody td").all_inner_texts() == [
            text
            for plan in device.kernels
            for text in (
                plan.name,
                f"{plan.blocks:,}",
                f"{plan.threads:,}",
                str(plan.launch_bounds),
                str(plan.resident_blocks),
            )
        ]
    expect(page.locator(".worker", has_text="busy").get_by_role("link")).to_have_attribute(
        "href", f"#/jobs/{job_id}"
    )
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 700})
        assert find_overflowing_elements(page) == []


def test_dashboard_works_behind_proxy_with_path_prefix(page, site):
    with run_prefix_proxy(site.url, "/lab/hitmill") as url:
        page.goto(f"{url}/docs")
        expect(get_region(page, "POST /v1/jobs")).to_be_visible()
        page.get_by_role("link", name="Submit").click()
        drop_file(page, "proxied.csv", THREE_HITS)
        get_button(page, "Cluster").click()
        assert "hit_map" in wait_for_figures(page)
        with page.expect_download() as download:
            page.get_by_role("link", name="clusters as parquet").click()
        assert len(pq.read_table(download.value.path())) == 3
        expect(page.get_by_role("group", name="Python")).to_contain_text(f'Client("{url}")')
        page.get_by_role("link", name="Overview").click()
        expect(page.locator(".jobs a.name").first).to_have_text("proxied.csv")
        assert page.url == f"{url}/#/"
        page.goto("about:blank")
