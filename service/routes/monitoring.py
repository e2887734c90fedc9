"""The monitoring routes: health checks, workers, totals and Prometheus metrics."""

from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from hitmill.schemas.jobs import Totals, Worker
from hitmill.service.context import get_context

METRICS_MEDIA_TYPE = "text/plain; version=0.0.4; charset=utf-8"

router = APIRouter(tags=["monitoring"])


@router.get("/healthz")
async def check_liveness() -> dict[str, str]:
    """Check that the API is running."""
    return {"status": "ok"}


@router.get("/readyz")
def check_readiness(request: Request) -> dict[str, str]:
    """Check that Redis responds."""
    get_context(request).store.ping()
    return {"status": "ok"}


@router.get("/v1/workers")
def list_workers(request: Request) -> list[Worker]:
    """List the live workers, with their devices and launch geometry."""
    return get_context(request).store.list_workers()


@router.get("/v1/totals")
def get_totals(request: Request) -> Totals:
    """Get the values of `/metrics` as JSON."""
    return get_context(request).store.get_totals()


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def get_metrics(request: Request) -> Response:
    """Get the Prometheus metrics. They are stored in Redis, so every API process returns the same values."""
    return Response(generate_latest(TotalsCollector(get_totals(request))), media_type=METRICS_MEDIA_TYPE)


class TotalsCollector(Collector):
    """Exposes ``totals`` as Prometheus metrics."""

    def __init__(self, totals: Totals) -> None:
        self._totals = totals

    def collect(self) -> Iterator[Metric]:
        totals = self._totals
        finished = {state: getattr(totals, state) for state in ("succeeded", "failed", "cancelled")}
        yield _create_labelled(CounterMetricFamily, "hitmill_jobs", "Finished jobs.", "state", finished)
        yield _create_labelled(
            GaugeMetricFamily, "hitmill_jobs_stored", "Stored jobs.", "state", totals.stored
        )
        yield CounterMetricFamily("hitmill_jobs_submitted", "Accepted jobs.", totals.submitted)
        yield CounterMetricFamily("hitmill_retries", "Retried attempts.", totals.retries)
        yield CounterMetricFamily("hitmill_hits", "Hits in succeeded jobs.", totals.hits_in)
        yield CounterMetricFamily("hitmill_clusters", "Clusters in succeeded jobs.", totals.clusters)
        yield CounterMetricFamily("hitmill_peak_overflow", "Peaks lost to max_peaks.", totals.peak_overflow)
        yield CounterMetricFamily(
            "hitmill_cluster_overflow", "Clusters lost to max_clusters.", totals.cluster_overflow
        )
        yield GaugeMetricFamily("hitmill_queue_length", "Tasks that wait for a worker.", totals.queue_length)
        yield _create_labelled(
            GaugeMetricFamily,
            "hitmill_celery_queue_length",
            "Celery messages.",
            "queue",
            totals.queue_lengths,
        )
        yield GaugeMetricFamily("hitmill_workers", "Live workers.", totals.workers)
        yield HistogramMetricFamily(
            "hitmill_job_latency_seconds",
            "Time from acceptance to result.",
            list(zip(totals.latency_counts, accumulate(totals.latency_counts.values()), strict=True)),
            totals.latency_sum_s,
        )


def _create_labelled(
    family: type[CounterMetricFamily | GaugeMetricFamily],
    name: str,
    description: str,
    label: str,
    values: Mapping[Any, int],
) -> Metric:
    metric = family(name, description, labels=[label])
    for label_value, value in values.items():
        metric.add_metric([label_value], value)
    return metric
