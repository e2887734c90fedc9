"""Opening the dashboard's page of a small and of a very large Timepix3 job, in Chromium.

    python -m benchmarks.dashboard [HITS...]

The large job takes about 30 bytes a hit of temporary disk space.
"""

import sys
import tempfile
import threading
from pathlib import Path
from time import perf_counter

import psutil

from benchmarks.timing import print_table
from hitmill.simulate.timepix3 import generate_words

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import launch_chromium
from support.service import HITMILL, ServiceProcesses

HEADER = [
    "Hits",
    "Binning, once (s)",
    "Worker's extra memory (MB)",
    "Counters shown (s)",
    "First plot (s)",
    "All plots (s)",
    "Data (kB)",
    "Another page of views (s)",
]
# The browser records the times, because polling it would add latency.
TIMER_SCRIPT = """
const STEPS = [".bars", "[data-drawn]", "[data-complete]"];
window.timeSteps = (start) => new Promise((resolve) => {
    const times = [];
    new MutationObserver((_, observer) => {
        while (times.length < STEPS.length && document.querySelector(STEPS[times.length]))
            times.push((performance.now() - start) / 1000);
        if (times.length < STEPS.length) return;
        observer.disconnect();
        const fetched = performance.getEntriesByType("resource").filter((entry) => entry.startTime >= start);
        resolve([...times, Math.round(fetched.reduce((sum, entry) => sum + entry.transferSize, 0) / 1000)]);
    }).observe(document, { subtree: true, childList: true, attributes: true });
});
window.firstVisit = timeSteps(0);
"""
OPEN_JOB = "id => { location.hash = `#/jobs/${id}`; return timeSteps(performance.now()); }"


def measure_request(service, path):
    """Return the response time in seconds, and the growth of the worker's private memory in bytes."""
    supervisor, done = psutil.Process(service.client.workers()[0].pid), threading.Event()
    worker_processes = [supervisor, *supervisor.children(recursive=True)]

    def get_private_bytes():
        usages = [process.memory_info() for process in worker_processes]
        return sum(
            usage.rss - getattr(usage, "shared", 0) for usage in usages
        )  # The kernel can evict mapped files.

    def sample_memory():
        while not done.wait(0.02):
            sizes.append(get_private_bytes())

    sizes, start = [get_private_bytes()], perf_counter()
    threading.Thread(target=sample_memory).start()
    try:
        service.http.get(path).raise_for_status()
    finally:
        done.set()
    return perf_counter() - start, max(sizes) - sizes[0]


def restart_worker(processes, service):
    """Start a new worker. One that ran the job would reuse its freed memory and hide the growth."""
    for worker in service.client.workers():
        psutil.Process(worker.pid).terminate()
    service.wait_for_workers(0)
    processes.start_process([*HITMILL, "worker"])
    service.wait_for_workers(1)


def measure_job(processes, service, page, hit_count):
    path = processes.directory / f"{hit_count}.tpx3"
    with path.open("wb") as file:
        file.writelines(words.data for words in generate_words(0, hit_count))
    job = service.client.submit(path).wait()
    path.unlink()
    restart_worker(processes, service)
    binning_s, extra_bytes = measure_request(service, f"/v1/jobs/{job.id}/plots?wait=300")
    views_s, _ = measure_request(service, f"/v1/jobs/{job.id}/views?wait=300&time={hit_count * 50}")
    openings = []
    for _ in range(3):
        page.goto(f"{service.url}/#/")
        page.wait_for_selector(".jobs table")
        openings.append(page.evaluate(OPEN_JOB, job.id))
    return [
        f"{hit_count:,}",
        binning_s,
        round(extra_bytes / 1e6),
        *sorted(openings, key=lambda times: times[2])[1],
        views_s,
    ], job


def measure_first_visit(browser, address):
    """Time a visit with an empty browser cache, which includes fetching and parsing Plotly."""
    with open_page(browser) as page:
        page.goto(address)
        return page.evaluate("firstVisit")


def open_page(browser):
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(300_000)
    page.add_init_script(TIMER_SCRIPT)
    return page


def main():
    sizes = [int(float(word)) for word in sys.argv[1:]] or [10**5, 10**8]
    with (
        tempfile.TemporaryDirectory() as name,
        ServiceProcesses(Path(name), blob_url=Path(name) / "blobs") as processes,
        launch_chromium() as browser,
    ):
        service, page = processes.start_api(), open_page(browser)
        restart_worker(processes, service)
        rows, jobs = zip(
            *(measure_job(processes, service, page, hit_count) for hit_count in sizes), strict=True
        )
        print("From the overview, with Plotly loaded (the median of three):\n")
        print_table(HEADER, rows)
        print("A browser's first visit, to a job that has been binned:\n")
        visits = (
            [row[0], *measure_first_visit(browser, f"{service.url}/#/jobs/{job.id}")]
            for row, job in zip(rows, jobs, strict=True)
        )
        print_table([HEADER[0], *HEADER[3:6], "Data and scripts (kB)"], visits)


if __name__ == "__main__":
    main()
