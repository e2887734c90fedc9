"""The form's text fields for the nested settings."""

from playwright.sync_api import expect

import hitmill
from hitmill.simulate.timepix3 import generate_words
from support.browser import get_button, wait_for_figures
from support.jobs import assert_matches_library


def test_form_submits_time_walk_and_stages(page, site, tmp_path):
    (path := tmp_path / "run.tpx3").write_bytes(
        b"".join(words.tobytes() for words in generate_words(1, 5000))
    )
    settings = {"time_walk": "a=778,b=4,c=-9", "stages": "radius=10,time_window=10000", "min_hit_charge": "5"}
    page.goto(site.url)
    page.get_by_role("link", name="Submit", exact=True).click()
    page.set_input_files("#hits", path)
    for name, text in settings.items():
        page.get_by_label(name, exact=True).fill(text)
    get_button(page, "Cluster").click()

    expect(page.locator(".heading")).to_contain_text("run.tpx3succeeded")
    assert "size" in wait_for_figures(page)
    assert hitmill.cluster(path, **settings).counters.hits_below_threshold > 0
    assert_matches_library(site.client.job(page.url.rpartition("/")[2]), path, **settings)
