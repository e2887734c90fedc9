"""The TPC detector: uploads digits, runs the TPC kernels and reports invalid digits."""

from typing import NoReturn

from hitmill.detectors.base import BatchResult, Detector, record_overflows
from hitmill.detectors.batch import HitBatch
from hitmill.detectors.tpc.pad_layout import load_layout, require_pads, upload_layout
from hitmill.kernels.stage_timer import StageTimer
from hitmill.kernels.targets.base import Target
from hitmill.kernels.tpc.digit_encoding import IDS, MAX_ADC, NO_EVENT, Digits, InvalidDigitsError
from hitmill.kernels.tpc.peak_finding import Cuts
from hitmill.kernels.tpc.sorting import MAX_DIGITS
from hitmill.kernels.tpc.stages import TpcOptions, find_clusters
from hitmill.readers import Hits
from hitmill.schemas.counters import Counters
from hitmill.schemas.errors import InputError
from hitmill.schemas.tpc import TpcSettings
from hitmill.validation import TableValidator


def get_cuts(settings: TpcSettings) -> Cuts:
    """Return the thresholds of ``settings`` in the form that the kernels take."""
    return Cuts(*(getattr(settings, name) for name in Cuts._fields))


class TpcDetector(Detector):
    """ALICE O2's cluster finder. Clusters are sorted by event and sector, and never cross either."""

    partition_keys = ("event", "sector")
    sort_keys = ("event",)

    def __init__(self, source: Hits) -> None:
        settings = source.settings
        assert isinstance(settings, TpcSettings)
        self._layout, self._cuts = load_layout(settings), get_cuts(settings)
        self._options = TpcOptions(*(getattr(settings, name) for name in TpcOptions._fields))

    def cluster_batch(
        self, batch: HitBatch, target: Target, timer: StageTimer, with_labels: bool
    ) -> BatchResult:
        if batch.hit_count > MAX_DIGITS:
            raise InputError(
                f"A sector has {batch.hit_count:,} digits in one event; the limit is {MAX_DIGITS:,}."
            )
        columns = target.upload_columns(batch.columns)
        layout = upload_layout(target, self._layout)
        if target.on_gpu:
            timer.record_stage("upload")
        try:
            output = find_clusters(
                target, Digits(**{"event": NO_EVENT} | columns), layout, self._cuts, self._options, timer
            )
        except InvalidDigitsError:
            self._raise_digit_error(batch)
        batch.verify_ranges(output.ranges)
        counters = Counters(
            hits_in=batch.hit_count, clusters=len(output.clusters["row"]), peaks=output.peak_count
        )
        for kind, overflows in output.overflows.items():
            record_overflows(
                counters, kind, overflows, getattr(self._options, f"max_{kind}s"), by_sector=True
            )
        return BatchResult(
            counters, {"clusters": output.clusters} | ({"peaks": output.peaks} if output.peaks else {})
        )

    def _raise_digit_error(self, batch: HitBatch) -> NoReturn:
        """The kernels only detect that some digit is invalid. This finds the first one."""
        table = TableValidator(batch.columns, names=batch.source.names, get_input_row=batch.get_input_row)
        require_pads(table, self._layout)
        remedy = (
            "time_packed holds no more, so leave out packed"
            if self._options.packed
            else "give it in time bins"
        )
        table.require_range("time", 0, self._options.last_time + 1, remedy)
        table.require_range("charge", 0, MAX_ADC, "give it in ADC counts")
        table.require_unique(IDS)
        table.raise_changed_error()
