"""The live view of a stream, in Chromium against the real service."""

import numpy as np
from playwright.sync_api import expect

from hitmill.simulate.timepix3 import generate_words
from support.browser import get_region, open_job

SUM_OF_SIZE_COUNTS = """() => {
  const counts = document.querySelector("[data-figure=size] .plot")?._fullData?.[0].y ?? [];
  return counts.reduce((sum, count) => sum + count, 0);
}"""


def test_page_follows_an_open_stream_to_its_end(page, site):
    data = np.concatenate(list(generate_words(3, 20_000))).tobytes()
    stream = site.client.open_stream(look_ahead=0, max_lateness=5e5)
    stream.send(data[:100_000])
    row_count = len(next(stream.iterate_clusters()))
    open_job(page, site, stream)
    expect(get_region(page, "Open stream")).to_contain_text(f"{row_count:,}")
    for name in ("hit_map", "rate", "size", "charge", "tof"):
        expect(page.locator(f"[data-figure={name}][data-drawn]")).to_be_visible()
    page.wait_for_function(f"() => ({SUM_OF_SIZE_COUNTS})() === {row_count}")

    stream.send(data[100_000:])
    stream.close()
    page.wait_for_function(f"() => ({SUM_OF_SIZE_COUNTS})() === {len(stream.result().clusters)}")
    expect(get_region(page, "Where every hit went")).to_contain_text("20,000")
