"""Submitting and rerunning jobs, in Chromium against the real service."""

import re

import pyarrow.parquet as pq
from playwright.sync_api import expect

import hitmill
from hitmill.schemas.formats import FORMATS
from hitmill.schemas.settings import DETECTORS
from hitmill.simulate import pixels
from hitmill.writers import write_table
from support.browser import (
    THREE_HITS,
    consume_errors,
    drop_file,
    get_button,
    get_region,
    open_job,
    run_job,
    wait_for_figures,
)
from support.service import wait_until


def test_submitted_file_gives_plots_and_downloads(page, site, tmp_path):
    path, mask = tmp_path / "run 7.parquet", tmp_path / "mask.csv"
    write_table(hits := pixels.generate("telescope", 0, 60), path)
    mask.write_text(f"x,y\n{hits['x'][0]},{hits['y'][0]}\n")
    expected = hitmill.cluster(path, min_size=2, mask=mask)

    page.goto(site.url)
    page.get_by_role("link", name="Submit", exact=True).click()
    page.set_input_files("#hits", path)
    page.get_by_label("min_size").fill("2")
    page.get_by_label("mask", exact=True).set_input_files(mask)
    get_button(page, "Cluster").click()

    expect(page.locator(".heading")).to_contain_text("run 7.parquetsucceeded")
    assert wait_for_figures(page) == [
        "hit_map",
        "view",
        "centroid_map",
        "size",
        "charge",
        "per_event",
        "by_module",
        "correlation_x",
        "correlation_y",
    ]
    hit_counts = get_region(page, "Where every hit went").locator(".number").all_inner_texts()
    counters = expected.counters.model_dump(exclude={"hits_in"})
    assert len(hit_counts) == sum(name.startswith("hits_") for name in counters)
    assert [text for text in hit_counts if text != "0"] == [
        f"{count:,}" for count in (counters["hits_clustered"], counters["hits_cut"], 2)
    ]
    expect(get_region(page, "Time per stage")).to_contain_text("read")
    expect(get_region(page, "Settings")).to_contain_text("min_size2maskan uploaded file")
    with page.expect_download() as download:
        page.get_by_role("link", name="clusters as parquet").click()
    assert pq.read_table(download.value.path()).equals(expected.clusters)

    view = page.locator("[data-figure=view]")
    event, module = view.get_by_label("event", exact=True), view.get_by_label("module", exact=True)
    event.fill("50")
    module.fill("0")
    module.press("Enter")
    expect(view.get_by_role("status")).to_be_empty()
    get_button(view, "Previous").press("Enter")  # This fetches the previous page.
    expect(event).to_have_value("49")
    expect(get_button(view, "Previous")).to_be_focused()
    event.fill("999")
    event.press("Enter")
    expect(view.get_by_role("status")).to_have_text("No hits at event=999, module=5.")


def test_invalid_setting_shows_error_and_keeps_form(page, site):
    page.goto(f"{site.url}/#/submit")
    get_button(page, "Cluster").click()
    expect(get_region(page, "Uploads")).to_contain_text("Choose a file")
    drop_file(page, "hits.csv", THREE_HITS)
    page.get_by_label("min_size").fill("0")
    get_button(page, "Cluster").click()
    expect(get_region(page, "Uploads")).to_contain_text("min_size")
    expect(page.get_by_label("min_size")).to_have_value("0")
    consume_errors(page, "status of 422")


def test_tpc_overflow_is_shown_and_can_be_rerun(page, site):
    page.goto(f"{site.url}/#/submit")
    page.get_by_label("detector").select_option("alice-tpc")
    expect(page.get_by_label("min_size")).to_have_count(0)
    page.get_by_label("max_peaks").fill("9000")
    get_button(page, "Run a simulated example").click()
    assert wait_for_figures(page)[:4] == ["view", "q_max", "q_tot", "row_sector"]

    (job,) = site.client.jobs(limit=1).jobs
    first, overflow = job.counters.overflows[0], get_region(page, "Overflow: the result is incomplete")
    expect(overflow).to_contain_text(f"lost {job.counters.peak_overflow:,} peaks")
    expect(overflow.locator("tbody tr").first.locator("td")).to_have_text(
        ["max_peaks", "0", str(first.sector), f"{first.needed:,}", "9,000", f"{first.needed - 9000:,}"]
    )
    page.get_by_label("max_peaks").fill("")
    get_button(page, "Run again").click()
    expect(page.locator(".heading .badge")).to_have_text("succeeded")
    assert site.client.jobs(limit=1).jobs[0].settings == {"detector": "alice-tpc"}

    page.get_by_role("link", name="Overview").click()
    expect(get_region(page, "Peak overflow")).to_contain_class("alarm")
    expect(get_region(page, "Peak overflow").locator(".value")).to_have_text(
        f"{job.counters.peak_overflow:,}"
    )
    get_region(page, "Peak overflow").get_by_role("link").click()
    expect(get_button(page, "overflow")).to_have_attribute("aria-pressed", "true")
    expect(page.locator(".jobs tbody tr").first).to_contain_text("overflowlost")
    expect(page.locator(".jobs .badge:not(.overflow)")).to_have_count(0)


def test_unknown_columns_get_roles_and_rerun_without_upload(page, site):
    page.goto(f"{site.url}/#/submit")
    drop_file(page, "own-names.csv", "evt_no,pix_c,pix_r,amp,note\n0,1,1,5,a\n0,2,1,5,b\n1,1,1,7,c\n")
    page.get_by_label("min_charge").fill("8")
    get_button(page, "Cluster").click()
    expect(get_region(page, "The job failed")).to_be_visible()
    page.go_back()
    expect(page.locator(".drop")).to_contain_text("own-names.csv")
    expect(page.get_by_label("min_charge")).to_have_value("8")
    page.go_forward()

    roles = {"evt_no": "event", "pix_c": "x", "pix_r": "y", "amp": "charge", "note": "(unused)"}
    expect(page.locator(".roles td:first-child")).to_have_text(list(roles))
    expect(page.locator(".roles select:invalid")).to_have_count(5)
    for column, role in roles.items():
        page.get_by_label(f"Role of {column}").select_option(role)
    with page.expect_request("**/rerun?*") as request:
        get_button(page, "Run again").click()
    assert request.value.post_data is None
    expect(page.locator(".heading")).to_contain_text("3 hits to 1 cluster")
    expect(page.locator("#status")).to_contain_text("Unused columns: note")
    expect(get_region(page, "Uploads")).to_be_empty()


def test_column_that_restarts_events_can_be_ignored(page, site):
    body = "trig,x,y,burst\n0,1,1,0\n1,1,1,0\n0,1,1,1\n1,1,1,1\n"
    open_job(page, site, run_job(site, body, columns="event=trig,module=,charge="))
    page.get_by_label("Role of burst").select_option("ignore")
    get_button(page, "Run again").click()
    expect(page.locator(".heading")).to_contain_text("4 hits to 2 clusters")


def test_rerun_keeps_or_removes_tables_and_drops_settings_of_old_detector(page, site):
    job = site.client.submit(
        {"x": [1, 5], "y": [1, 5]}, mask=[(1, 1)], detector="cms-phase1", min_charge=0, min_charge_layer1=0
    ).wait()
    for action, summary in (("keep", "2 hits to 1 cluster"), ("remove", "2 hits to 2 clusters")):
        open_job(page, site, job)
        page.get_by_text("Run again with changed settings").click()
        page.get_by_label("detector").select_option("pixel")
        page.get_by_label("Remove the job's file").set_checked(action == "remove")
        get_button(page, "Run again").click()
        expect(get_region(page, "Settings")).to_contain_text("detectorpixel")
        expect(page.locator(".heading")).to_contain_text(summary)


def test_upload_error_is_visible_on_another_page_and_reload_warns(page, site):
    pending_routes, dialog_types = [], []
    page.route("**/v1/jobs?min_size=0", lambda route: pending_routes.append(route))
    page.on("dialog", lambda dialog: (dialog_types.append(dialog.type), dialog.dismiss()))
    page.goto(f"{site.url}/#/submit")
    drop_file(page, "slow.csv", THREE_HITS)
    page.get_by_label("min_size").fill("0")
    get_button(page, "Cluster").click()
    page.get_by_role("link", name="API").click()
    uploads = get_region(page, "Uploads")
    expect(uploads).to_contain_text(re.compile("slow.csv.*Cancel the upload"))
    page.evaluate("location.reload()")
    wait_until(lambda: page.evaluate("true") and dialog_types and pending_routes)
    pending_routes[0].continue_()

    expect(uploads).to_contain_text(re.compile("slow.csvNot submitted.*min_size"))
    uploads.get_by_role("link", name="Back to the form").click()
    expect(page.locator(".drop")).to_contain_text("slow.csv")
    page.reload()
    assert dialog_types == ["beforeunload"]
    consume_errors(page, "status of 422")


def test_form_offers_every_setting_and_keeps_values_across_detectors(page, site):
    page.goto(f"{site.url}/#/submit")
    page.get_by_label("duplicates").select_option("drop")
    for name, model in DETECTORS.items():
        page.get_by_label("detector").select_option(name)
        expected = {*model.model_fields, *model.spec.outputs} - {"detector"}
        assert set(page.locator(".field code").all_text_contents()) == expected
    page.get_by_label("detector").select_option("")
    expect(page.get_by_label("duplicates")).to_have_value("drop")
    expect(page.locator("[name=format] option")).to_have_text(["default (from the file)", *FORMATS])
    for file_format in FORMATS.values():
        drop_file(page, f"run{file_format.extensions[0]}", "")
        expect(page.locator("#detector option").first).to_have_text(
            f"from the file ({file_format.default_detector})"
        )
    get_button(page, "Clear the form").click()
    expect(page.get_by_label("duplicates")).to_have_value("")


def test_calibration_images_are_sent_under_their_keys(page, site):
    images = {"gain": b"2 2 2 2\n" * 4, "offset": b"1 1 1 1\n" * 4}
    page.goto(f"{site.url}/#/submit")
    drop_file(page, "hits.csv", "x,y,charge\n1,1,10\n")
    files = [
        {"name": f"{key}.txt", "mimeType": "text/plain", "buffer": image} for key, image in images.items()
    ]
    page.get_by_label("calibration", exact=True).set_input_files(files)
    for key in images:
        page.get_by_label(f"{key}.txt is").select_option(f".{key}")
    page.get_by_label("Job name").fill("calibrated")
    page.get_by_label("Tags").fill("beam, week 2")
    get_button(page, "Cluster").click()
    expect(page.locator(".heading")).to_contain_text("calibratedsucceeded beam week 2")
    expect(page.get_by_role("group", name="Python")).to_contain_text('("hits.csv", calibration={"gain": ')
    (job,) = site.client.jobs(limit=1).jobs
    expected = hitmill.cluster(
        {"x": [1], "y": [1], "charge": [10]}, calibration={"x": [1], "y": [1], "gain": [2.0], "offset": [1.0]}
    )
    assert site.client.job(job.id).result().clusters["charge"] == expected.clusters["charge"]
