"""Settable bins, image downloads and telescopes, in Chromium against the real service."""

import numpy as np
import tifffile
from playwright.sync_api import expect

import hitmill
from hitmill.simulate.examples import simulate_radiograph
from support.browser import consume_errors, get_button, get_region, open_job, run_job, wait_for_figures


def test_bins_are_set_on_the_plots_and_the_image_is_downloaded(page, site, tmp_path):
    (path := tmp_path / "run.tpx3").write_bytes(simulate_radiograph()[1])
    result = hitmill.cluster(path)
    open_job(page, site, run_job(site, path.read_bytes()))
    wait_for_figures(page)
    centroid_map, spectrum = (page.locator(f"[data-figure={name}]") for name in ("centroid_map", "tof"))

    centroid_map.get_by_label("Bins per pixel").fill("2")
    centroid_map.get_by_label("tof [ns]", exact=True).fill("1e6:3e6")
    get_button(centroid_map, "Apply").click()
    expect(centroid_map).to_contain_text(f"{result.image(tof_bins=[1e6, 3e6]).sum():,} clusters with tof")
    expect(centroid_map).to_contain_text("In bins of 0.5")
    for bins, expected in [("5,1", "strictly ascending"), ("0:5e5:100", "Clusters / 5 µs")]:
        spectrum.get_by_label("Bins [ns]").fill(bins)
        get_button(spectrum, "Apply").click()
        expect(spectrum).to_contain_text(expected)
    consume_errors(page, "422")

    downloads = get_region(page, "Downloads")
    downloads.get_by_text("An image of the clusters").click()
    downloads.get_by_label("tof_bins").fill("0:9e6:3")
    with page.expect_download() as download:
        get_button(downloads, "image as tiff").click()
    np.testing.assert_array_equal(tifffile.imread(download.value.path()), result.image(tof_bins="0:9e6:3"))


def test_planes_are_submitted_with_their_masks_and_a_geometry(page, site, tmp_path):
    planes, masks = ([tmp_path / f"{stem}{index}.txt" for index in (1, 2, 10)] for stem in ("plane", "mask"))
    for plane, mask, line in zip(planes, masks, ("c 9", "c 9", "c 4"), strict=True):
        plane.write_text("event,x,y\n0,1,1\n1,4,5\n2,7,2\n")
        mask.write_text(line)
    (geometry := tmp_path / "geometry.csv").write_text("pitch_x,pitch_y\n2,2\n")
    page.goto(f"{site.url}/#/submit")
    page.set_input_files("#hits", planes)
    page.get_by_text("How to read the file").click()
    page.get_by_label("file_role").select_option("module")
    page.get_by_label("mask", exact=True).set_input_files(masks[::-1])
    page.get_by_label("geometry", exact=True).set_input_files(geometry)
    get_button(page, "Cluster").click()

    wait_for_figures(page)
    clusters = site.client.job(page.url.rpartition("/")[2]).result().clusters
    assert clusters["local_x"].to_pylist() == [3, 9, 15, 3, 9, 15, 3, 15]
    card = page.locator("[data-figure=correlation_x]")
    expect(card).to_contain_text("3 pairs of clusters")
    card.get_by_role("combobox").select_option("1 and 2")
    expect(card).to_contain_text("2 pairs of clusters")
