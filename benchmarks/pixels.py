"""``hitmill.cluster()`` on an Arrow table, everything included, beside ACTS and the SciPy baseline."""

import argparse
from functools import partial

import hitmill
from benchmarks.peers import (
    EVENTS,
    count_acts_clusters,
    count_scipy_clusters,
    measure_ns_beside_acts,
    simulate_pixels,
)
from benchmarks.timing import measure_added_bytes, measure_best_s, print_table


def measure_workload(name: str) -> list[object]:
    hits = simulate_pixels(name)
    cluster = partial(hitmill.cluster, hits, device="cpu", threads=1)
    if {cluster().counters.clusters, count_scipy_clusters(hits), count_acts_clusters(hits)} - {None} != {
        cluster().counters.clusters
    }:
        raise SystemExit(f"{name}: the clusterers disagree")
    results = []
    calls = [cluster, lambda: results.append(cluster()), partial(cluster, threads=2)]
    one, kept, two, acts = measure_ns_beside_acts([(call, len(hits)) for call in calls], 12, name)
    scipy = measure_best_s(partial(count_scipy_clusters, hits), 3) / len(hits) * 1e9
    memory = measure_added_bytes(cluster)
    ratios = [acts and acts / one, acts and acts / kept, scipy / one, one / two]
    return [name, one, kept, acts, scipy, *ratios, memory and memory / hits.nbytes]


def measure_calls() -> list[list[object]]:
    hits = simulate_pixels("cms_pu50")
    cluster, results = partial(hitmill.cluster, hits, device="cpu", threads=1), []
    calls = {
        "`pixel`": cluster,
        "`cms-phase1`": partial(cluster, detector="cms-phase1"),
        "`shape=True`": partial(cluster, shape=True),
        "`pixel`, kept": lambda: results.append(cluster()),
    }
    *times_ns, acts = measure_ns_beside_acts([(call, len(hits)) for call in calls.values()], 16)
    return [
        [name, time_ns, acts, acts and acts / time_ns] for name, time_ns in zip(calls, times_ns, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=["calls", "workloads"], help="print only this table")
    table = parser.parse_args().table
    print('One thread, in ns a hit. "Kept" is with every earlier result alive, so on fresh memory.\n')
    if table != "workloads":
        print_table(["Call on cms_pu50", "hitmill", "ACTS", "Times ACTS"], measure_calls())
    if table != "calls":
        header = ["Workload", "hitmill", "Kept", "ACTS", "SciPy", "Times ACTS", "Kept, times ACTS"]
        header += ["Times SciPy", "Two threads, times one", "Added memory, times input"]
        print_table(header, map(measure_workload, EVENTS))


if __name__ == "__main__":
    main()
