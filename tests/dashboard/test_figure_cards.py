"""Reading plots in Chromium: zoom, touch, the event display, saved images and layout."""

import re

import pytest
from playwright.sync_api import expect

import hitmill
from hitmill.simulate import pixels
from support.browser import (
    consume_errors,
    find_overflowing_elements,
    get_button,
    get_region,
    open_job,
    run_job,
    wait_for_figures,
)
from support.service import wait_until


@pytest.fixture(scope="module")
def telescope_job(site):
    return site.client.submit(pixels.generate("telescope", 0, 60), name="<b>run 7.parquet").wait()


def get_card(page, name):
    return page.locator(f"[data-figure={name}]")


def get_axis_range(card, name):
    return card.locator(".plot").evaluate(f"plot => plot.layout.{name}axis.range")


def drag_zoom(page, card, start, stop):
    """Drag between two points, each given as fractions of the plot area's width and height."""
    card.scroll_into_view_if_needed()
    box = card.locator(".nsewdrag").bounding_box()
    points = [(box["x"] + x * box["width"], box["y"] + y * box["height"]) for x, y in (start, stop)]
    page.mouse.move(*points[0])
    page.mouse.down()
    page.mouse.move(*points[1], steps=3)
    page.mouse.up()
    expect(card.get_by_role("button", name="Reset")).to_be_visible()


def swipe_up(page, card):
    card.scroll_into_view_if_needed()
    box, session = card.locator(".nsewdrag").bounding_box(), page.context.new_cdp_session(page)
    for step, event_type in enumerate(["touchStart", *["touchMove"] * 6]):
        point = {"x": box["x"] + 60 + 4 * step, "y": box["y"] + box["height"] - 20 - 20 * step}
        session.send("Input.dispatchTouchEvent", {"type": event_type, "touchPoints": [point]})
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})


def test_example_follows_theme_and_fills_every_row(page, site):
    page.goto(f"{site.url}/#/submit")
    get_button(page, "Run a simulated example").press("Enter")
    assert wait_for_figures(page) == [
        "hit_map",
        "view",
        "centroid_map",
        "size",
        "charge",
        "rate",
        "tof",
        "delay",
    ]
    expect(page.locator("[data-figure=hit_map] figcaption")).to_contain_text("3 hot pixels")

    size = page.locator("[data-figure=size]")
    size.get_by_role("button", name="Logarithmic").click()
    assert size.locator(".plot").evaluate("plot => plot.layout.yaxis.type") == "linear"
    expect(size.locator(".xtitle")).to_have_css("fill", "rgb(27, 35, 48)")
    page.emulate_media(color_scheme="dark")
    expect(size.locator(".xtitle")).to_have_css("fill", "rgb(226, 232, 240)")

    unused_widths_script = """rows => rows.flatMap(row => {
        const boxes = [...row.children].map(card => card.getBoundingClientRect());
        const lines = [...Map.groupBy(boxes, box => box.top).values()];
        return lines.map(line => row.getBoundingClientRect().right - line.at(-1).right);
    })"""
    for width in (1280, 1366):
        page.set_viewport_size({"width": width, "height": 700})
        assert max(page.locator(".cards, .figures").evaluate_all(unused_widths_script)) < 1

    page.set_viewport_size({"width": 360, "height": 700})
    wait_until(lambda: size.locator(".main-svg").first.bounding_box()["width"] < 360)
    assert find_overflowing_elements(page) == []


def test_zoom_survives_redraws_until_reset(page, site, telescope_job):
    open_job(page, site, telescope_job)
    wait_for_figures(page)
    size = get_card(page, "size")
    full_x = get_axis_range(size, "x")
    drag_zoom(page, size, (0.1, 0.2), (0.6, 0.35))
    x, log_y = get_axis_range(size, "x"), get_axis_range(size, "y")
    assert x != full_x
    assert log_y[1] - log_y[0] < 1
    assert size.locator(".ytick").count() >= 2
    size.get_by_role("button", name="Enlarge").click()
    page.set_viewport_size({"width": 900, "height": 700})
    wait_until(lambda: size.locator(".plot").evaluate("plot => plot.layout.width") < 900)
    assert (get_axis_range(size, "x"), get_axis_range(size, "y")) == (x, pytest.approx(log_y))
    size.get_by_role("button", name="Logarithmic").click()
    assert (get_axis_range(size, "x"), get_axis_range(size, "y")) == (
        x,
        pytest.approx([10**y for y in log_y]),
    )
    size.get_by_role("button", name="Reset").click()
    assert get_axis_range(size, "x") == full_x

    view = get_card(page, "view")
    full_x = get_axis_range(view, "x")
    drag_zoom(page, view, (0.2, 0.2), (0.5, 0.5))
    x = get_axis_range(view, "x")
    get_button(view, "Next").click()
    assert get_axis_range(view, "x") == x != full_x
    view.locator(".nsewdrag").dblclick()
    wait_until(lambda: get_axis_range(view, "x") == full_x)


def test_url_holds_the_view_and_a_jump_reports_absent_event(page, site):
    open_job(page, site, run_job(site, "event,x,y\n" + "".join(f"{2 * index},1,1\n" for index in range(40))))
    wait_for_figures(page)
    view = get_card(page, "view")
    event, status = view.get_by_label("event", exact=True), view.get_by_role("status")
    for text, expected_status, shown in (
        ("+6", "", "6"),
        ("six", re.compile("`event` must be an integer, got 'six'"), "six"),
        ("61", "No hits at event=61. Showing event=62.", "62"),
    ):
        event.fill(text)
        event.press("Enter")
        expect(status).to_have_text(expected_status)
        expect(event).to_have_value(shown)
    get_button(view, "Next").click()
    expect(page).to_have_url(re.compile(r"\?event=64$"))
    page.reload()
    expect(event).to_have_value("64")
    consume_errors(page, "status of 422")


def test_png_has_title_source_position_and_caption(page, site, telescope_job):
    page.add_init_script("""{
        const { fillText } = CanvasRenderingContext2D.prototype;
        window.drawnTexts = [];
        CanvasRenderingContext2D.prototype.fillText = function (text, ...rest) {
            drawnTexts.push(text);
            fillText.call(this, text, ...rest);
        };
    }""")
    page.goto(f"{site.url}/#/jobs/{telescope_job.id}?event=1&module=2")
    wait_for_figures(page)
    view = get_card(page, "view")
    with page.expect_download() as download:
        view.get_by_role("button", name="PNG").click()
    assert download.value.suggested_filename.endswith("run 7_view_event-1_module-2.png")
    assert download.value.path().read_bytes().startswith(b"\x89PNG")
    assert page.evaluate("drawnTexts") == [
        "Hits coloured by cluster",
        "<b>run 7.parquet: event=1, module=2",
        view.locator("figcaption").inner_text(),
    ]


@pytest.mark.parametrize(
    "context",
    [{"viewport": {"width": 390, "height": 700}, "has_touch": True, "is_mobile": True}],
    indirect=True,
    ids=["phone"],
)
def test_swipe_scrolls_unless_zoom_is_switched_on(page, site, telescope_job):
    open_job(page, site, telescope_job)
    wait_for_figures(page)
    size = get_card(page, "size")
    size.scroll_into_view_if_needed()
    full_y, scroll_y = get_axis_range(size, "y"), page.evaluate("scrollY")
    swipe_up(page, size)
    wait_until(lambda: page.evaluate("scrollY") > scroll_y + 50)
    assert get_axis_range(size, "y") == full_y
    size.get_by_role("button", name="by touch").tap()
    swipe_up(page, size)
    wait_until(lambda: get_axis_range(size, "y") != full_y)
    expect(page.locator(".modebar")).to_have_count(0)
    assert find_overflowing_elements(page) == []


def test_report_and_notebook_cell_draw_without_service(page, tmp_path):
    report = hitmill.cluster(pixels.generate("telescope", 0, 3), max_clusters=9).plot()
    report.save(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert sorted(wait_for_figures(page)) == sorted(report)
    expect(page.locator(".alarm")).to_contain_text("Fixed buffers lost")
    position = page.locator(".viewer input").evaluate_all("all => all.map(input => input.value)")
    get_button(page, "Next").click()
    assert page.locator(".viewer input").evaluate_all("all => all.map(input => input.value)") > position
    expect(page).to_have_url(re.compile("#event=.*&module="))

    (tmp_path / "cell.html").write_text(f'<meta charset="utf-8">{report._repr_html_()}', "utf-8")
    page.goto((tmp_path / "cell.html").as_uri())
    assert sorted(wait_for_figures(page.frames[1])) == sorted(report)
    get_button(page.frames[1], "Next").click()


def test_report_of_empty_input_has_no_peak_counters(page, tmp_path):
    hitmill.cluster({"x": [], "y": []}).plot().save(tmp_path / "report.html")
    page.goto((tmp_path / "report.html").as_uri())
    assert wait_for_figures(page) == []
    expect(get_region(page, "Where every hit went")).to_contain_text("The input has no hits.")
    expect(page.locator("main")).not_to_contain_text("Peaks")
