"""The pixel detector: preprocesses a batch, runs the pixel kernels and describes the result to the merger."""

from dataclasses import replace
from math import inf

import numpy as np

from hitmill.detectors.base import BatchResult, Detector, HoldResult, Merger, record_overflows
from hitmill.detectors.batch import NO_ROWS, HitBatch
from hitmill.detectors.pixel.batch_layout import LayoutBuilder
from hitmill.detectors.pixel.boundary_merge import start_boundary_search
from hitmill.detectors.pixel.calibration import load_setting_tables
from hitmill.detectors.pixel.preprocessing import (
    PreprocessedHits,
    create_charge_overflow_error,
    preprocess_hits,
)
from hitmill.detectors.pixel.relabeling import PixelMerger
from hitmill.detectors.pixel.stage_input import StageInput
from hitmill.kernels.pixel.adjacency import Reach
from hitmill.kernels.pixel.compact import MAX_INTEGER, Cuts
from hitmill.kernels.pixel.reductions import ChargeOverflowError, Estimators
from hitmill.kernels.pixel.relabel import compose_label
from hitmill.kernels.pixel.stages import Clusters, PixelParameters, run_pixel_stages
from hitmill.kernels.primitives.sort import scatter
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import INDEX, Target
from hitmill.readers import Hits
from hitmill.schemas.counters import Counters
from hitmill.schemas.pixel import CMS_LAYER1_MODULES, CmsSettings, PixelChainSettings
from hitmill.schemas.settings import cache_per_settings


@cache_per_settings
def get_pixel_parameters(settings: PixelChainSettings) -> PixelParameters:
    """Return ``settings`` in the form that the kernels take."""
    inner_modules, min_charge_inner = (
        (CMS_LAYER1_MODULES, settings.min_charge_layer1) if isinstance(settings, CmsSettings) else (0, 0)
    )
    cuts = Cuts(
        settings.min_size,
        settings.min_charge,
        inner_modules,
        min_charge_inner,
        min_seed_charge=settings.min_seed_charge,
        max_size=settings.max_size or MAX_INTEGER,
        max_charge=inf if settings.max_charge is None else settings.max_charge,
    )
    is_weighted = settings.weighting == "charge"
    weight_offset = (settings.weight_offset or 0) if is_weighted else 0
    optional_columns: tuple[str, ...] = ("shape",) if settings.shape else ()
    if settings.geometry is not None and not settings.stages:  # The variances of the positions need these.
        optional_columns += ("sigma_x", "sigma_y")
    return PixelParameters(
        reach=Reach(np.uint64(settings.reach_x), np.uint64(settings.reach_y), settings.connectivity == 8),
        time_window=settings.time_window or 0,
        drop_duplicates=settings.duplicates == "drop",
        cuts=cuts,
        max_clusters=settings.max_clusters,
        optional_columns=optional_columns,
        estimators=Estimators(is_weighted, weight_offset, settings.time_estimator == "seed"),
        radius=settings.radius,
    )


def _run_next_stage(stage_input: StageInput, result: BatchResult, target: Target, timer: StageTimer) -> None:
    """Replace the clusters of a whole input with their clusters, on the target."""
    clusters, labels = result.tables["clusters"], result.labels
    hits = stage_input.create_hits(clusters)
    stage_result = PixelDetector(hits).cluster_batch(
        HitBatch.from_hits(hits), target, timer, with_labels=True
    )
    counters, stage_labels = stage_result.counters, stage_result.labels
    if labels is not None:
        target.launch(compose_label, len(labels), stage_labels, labels)
    if counters.hits_clustered < counters.hits_in:
        cut_count = int((clusters["size"] * (stage_labels < 0)).sum())  # type: ignore[operator]
        result.counters.add(Counters(hits_cut=cut_count, hits_clustered=-cut_count))
    result.tables, result.counters.clusters = stage_result.tables, counters.clusters
    timer.record_stage("compaction")


class PixelDetector(Detector):
    """Connected-component clustering of pixel hits, with an optional time window."""

    partition_keys: tuple[str, ...] = ("event", "time", "module", "x", "y")
    sort_keys: tuple[str, ...] = ("event", "time")
    orders_by_first_hit = True

    def __init__(self, source: Hits) -> None:
        settings, self._charge_name = source.settings, source.names.get("charge", "charge")
        assert isinstance(settings, PixelChainSettings)
        self._settings, self._tables = settings, load_setting_tables(settings, source.categories)
        self._parameters = get_pixel_parameters(settings)
        # Duplicates are found only within a batch, and overlapping batches could separate two copies.
        self.allows_time_overlap = settings.duplicates == "keep"
        if settings.file_role == "module":  # The planes are read one after another.
            self.sort_keys = ("module", "event", "time")
            self.partition_keys = (*self.sort_keys, "x", "y")
        self.stage_input = StageInput(source, settings) if settings.stages else None

    @property
    def divides_time_series(self) -> bool:  # type: ignore[override]
        """See ``split_time_series``. A further stage would run on one thread."""
        settings = self._settings
        is_narrow = settings.radius is None and max(settings.reach_x, settings.reach_y) <= 1
        return is_narrow and settings.duplicates == "keep" and not settings.stages

    def cluster_batch(
        self, batch: HitBatch, target: Target, timer: StageTimer, with_labels: bool
    ) -> BatchResult:
        preprocessed = preprocess_hits(batch, self._settings, self._tables, target, timer)
        parameters, get_boundary_indices = self._parameters, None
        if batch.boundaries:
            columns = preprocessed.hits._asdict()
            get_boundary_indices = start_boundary_search(target, columns, batch.boundaries, parameters)
            if parameters.max_clusters is not None and any(side.splits_event for side in batch.boundaries):
                parameters = replace(parameters, max_clusters=None)  # The merger applies it.
            if parameters.cuts.min_seed_charge:  # The merger cuts the clusters near a boundary.
                parameters = replace(
                    parameters, optional_columns=(*parameters.optional_columns, "seed_charge")
                )
            timer.record_stage("join")
        try:
            clusters = run_pixel_stages(
                target, preprocessed.hits, preprocessed.ranges, parameters, timer, get_boundary_indices
            )
        except ChargeOverflowError:
            raise create_charge_overflow_error(self._charge_name) from None
        result = BatchResult(self._count_hits(batch, preprocessed, clusters), {"clusters": clusters.columns})

        labels = clusters.labels
        if preprocessed.indices is not None and (with_labels or batch.boundaries):
            labels = scatter(target, labels, preprocessed.indices, target.full(batch.hit_count, -1, INDEX))
        if batch.boundaries:
            boundary_indices = get_boundary_indices() if get_boundary_indices else NO_ROWS
            builder = LayoutBuilder(batch, target, preprocessed, clusters.labels, labels, boundary_indices)
            if self.stage_input:  # The merger reads the table on the device, on another stream.
                target.synchronize()
            else:
                result.download_tables(target, timer)
            has_interior = parameters.max_clusters == self._parameters.max_clusters
            layout = builder.build(result.tables["clusters"], has_interior, parameters.estimators)
            result.merge_state = layout._asdict()
            labels = labels[batch.rows.contiguous_indices]
            timer.record_stage("join")
        result.labels = labels if with_labels else None
        if self.stage_input and not batch.boundaries:
            del preprocessed, clusters, labels
            _run_next_stage(self.stage_input, result, target, timer)
        return result

    def create_merger(self, hold_result: HoldResult) -> Merger:
        return PixelMerger(self._parameters, self._charge_name, hold_result)

    def _count_hits(self, batch: HitBatch, preprocessed: PreprocessedHits, clusters: Clusters) -> Counters:
        dropped_count = clusters.hits_duplicate + clusters.hits_cut + clusters.hits_overflow
        clustered_count, cluster_count = (
            len(preprocessed.hits.x) - dropped_count,
            len(clusters.columns["size"]),
        )
        if clustered_count == batch.hit_count:
            return Counters(hits_in=clustered_count, clusters=cluster_count, hits_clustered=clustered_count)
        counters = Counters(
            hits_in=batch.hit_count,
            clusters=cluster_count,
            hits_clustered=clustered_count,
            hits_invalid=preprocessed.hits_invalid,
            hits_masked=preprocessed.hits_masked,
            hits_below_threshold=preprocessed.hits_below_threshold,
            hits_duplicate=clusters.hits_duplicate,
            hits_cut=clusters.hits_cut,
            hits_overflow=clusters.hits_overflow,
        )
        if clusters.overflows is not None:
            capacity = self._parameters.max_clusters or 0
            record_overflows(counters, "cluster", clusters.overflows, capacity, by_sector=False)
        return counters
