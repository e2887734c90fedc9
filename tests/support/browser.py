"""Headless Chromium, restricted to the loopback address, and helpers for the dashboard's tests."""

import re
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from support.tools import require_program

OFFLINE_OPTIONS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
THREE_HITS = "event,x,y\n0,1,1\n0,5,5\n0,9,9\n"


@contextmanager
def launch_chromium():
    path = require_program("chromium", "chromium-browser", "google-chrome")
    with (
        sync_playwright() as playwright,
        # An emulated GPU costs more CPU time than software compositing.
        playwright.chromium.launch(executable_path=path, args=[*OFFLINE_OPTIONS, "--disable-gpu"]) as browser,
    ):
        yield browser


def collect_errors(page):
    """Return a list that receives the page's console errors, warnings and uncaught exceptions."""
    errors = []
    page.on("console", lambda message: message.type in ("error", "warning") and errors.append(message.text))
    page.on("pageerror", lambda error: errors.append(error.stack or error.message))
    return errors


def consume_errors(page, pattern):
    """Assert that Chromium logged a failed request that matches ``pattern``, and remove all such entries."""
    assert any(re.search(pattern, error) for error in page.errors)
    page.errors[:] = [error for error in page.errors if not re.search(pattern, error)]


def run_job(site, body=THREE_HITS, **query):
    """Submit ``body`` over HTTP, and return the job once it has ended."""
    return site.client.job(site.http.post("/v1/jobs", params=query, content=body).json()["id"]).wait()


def open_job(page, site, job):
    page.goto(f"{site.url}/#/jobs/{job.id}")


def get_region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def get_button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def wait_for_figures(page):
    """Return the names of the figures once all are drawn."""
    page.wait_for_selector("#plots[data-complete]")
    return page.locator("[data-drawn]").evaluate_all("cards => cards.map(card => card.dataset.figure)")


def find_overflowing_elements(page):
    """Return the start of the text of each card, or of the page, whose content is wider than it."""
    script = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText.slice(0, 30))"
    return page.locator("html, .card, .worker").evaluate_all(script)


def drop_file(page, name, text):
    script = """([name, text]) => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], name));
        document.querySelector(".drop").dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
    }"""
    page.wait_for_selector(".drop")
    page.evaluate(script, [name, text])
