import pytest
from playwright.sync_api import expect

from support.browser import collect_errors, launch_chromium
from support.service import TIMEOUT_S, ServiceProcesses, processes  # noqa: F401

DESKTOP_OPTIONS = {"viewport": {"width": 1300, "height": 900}}


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """An API and one worker, which pauses jobs whose names start with ``hold``."""
    directory = tmp_path_factory.mktemp("site")
    (source_directory := directory / "sources").mkdir()
    settings = {"blob_url": directory / "blobs", "source_roots": source_directory}
    with ServiceProcesses(directory, **settings) as service_processes:
        service_processes.start_worker()
        endpoint = service_processes.start_api()
        endpoint.processes, endpoint.source_directory = service_processes, source_directory
        endpoint.wait_for_workers(1)
        yield endpoint


@pytest.fixture(scope="session")
def token_api(site):
    """A second API of ``site``, which requires the token ``open-sesame``."""
    return site.processes.start_api(api_token="open-sesame")


@pytest.fixture(scope="module")  # Playwright's running event loop would break other modules' asyncio tests.
def browser():
    expect.set_options(timeout=TIMEOUT_S * 1000)
    with launch_chromium() as chromium:
        yield chromium


@pytest.fixture(scope="module")
def context(browser, request):
    """A context that a module's tests share, with its caches. An indirect parameter gives its options."""
    with browser.new_context(**getattr(request, "param", DESKTOP_OPTIONS)) as shared_context:
        shared_context.set_default_timeout(TIMEOUT_S * 1000)
        yield shared_context


@pytest.fixture
def page(context):
    """A new tab. The test fails if it leaves an entry in ``page.errors``, or requests another host."""
    with context.new_page() as tab:
        tab.errors, urls = collect_errors(tab), []
        tab.on("request", lambda request: urls.append(request.url))
        yield tab
        assert tab.errors == []
        assert all(url.startswith(("http://127.0.0.1:", "file:", "blob:", "data:")) for url in urls)
