"""The settings of the TPC chain, and the geometry of ALICE's TPC."""

import json
from functools import cache
from importlib.resources import files
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from hitmill.schemas.columns import EVENT_COLUMN, ColumnSpec
from hitmill.schemas.detectors import DetectorSpec
from hitmill.schemas.reading import ReadSettings, TableInput

Byte = Annotated[int, Field(ge=0, le=255)]
Capacity = Annotated[int, Field(ge=0, lt=2**63)]


@cache
def load_alice_geometry() -> dict[str, Any]:
    """The pad rows of ALICE's TPC. The entry ``note`` explains the others."""
    geometry: dict[str, Any] = json.loads((files(__package__) / "alice_tpc_geometry.json").read_bytes())
    return geometry


class TpcSettings(ReadSettings):
    """A time projection chamber, clustered as ALICE O2 does. Charges are in ADC counts."""

    spec: ClassVar[DetectorSpec] = DetectorSpec(
        implementation="hitmill.detectors.tpc.detector:TpcDetector",
        columns={
            "event": EVENT_COLUMN,
            "sector": ColumnSpec("integer", ("sector", "sec"), is_required=True),
            "row": ColumnSpec("integer", ("row", "padrow"), is_required=True),
            "pad": ColumnSpec("integer", ("pad",), is_required=True),
            "time": ColumnSpec("integer", ("time", "timebin", "timestamp", "t"), is_required=True),
            "charge": ColumnSpec("number", ("charge", "adc", "q"), is_required=True),
        },
        outputs=("peaks",),
        plots="hitmill.plots.tpc:PLOTS",
        example="hitmill.simulate.examples:simulate_tpc",
        time_unit="time bins",
        charge_unit="ADC counts",
    )

    detector: Literal["alice-tpc"] = "alice-tpc"
    q_max_cut: Byte = Field(3, description="A peak must have more charge than this. In O2: cfQMaxCutoff.")
    dip_abs: Byte = Field(
        10, description="A dip between two peaks must be deeper than this. In O2: cfNoiseSuppressionEpsilon."
    )
    dip_rel: Byte = Field(
        76,
        description="A dip must also be deeper than dip_rel / 255 of the lower peak. In O2: "
        "cfNoiseSuppressionEpsilonRelative.",
    )
    inner_threshold: Byte = Field(
        0,
        description="A cluster extends beyond a cell that has more charge than this. In O2: "
        "cfInnerThreshold.",
    )
    min_split: Byte = Field(
        1, description="Flag a cluster as split if it shares at least this many cells. In O2: cfMinSplitNum."
    )
    q_tot_cut: Byte = Field(
        5, description="Drop a cluster whose rounded q_tot is at most this. In O2: cfQTotCutoff."
    )
    single_pad_cut: Byte = Field(
        0, description="Drop a cluster on one pad whose q_max is at most this. In O2: cfQMaxCutoffSinglePad."
    )
    single_time_cut: Byte = Field(
        0,
        description="Drop a cluster in one time bin whose q_max is at most this. In O2: "
        "cfQMaxCutoffSingleTime.",
    )
    packed: bool = Field(False, description="Add O2's packed columns, and return time as O2's float32.")
    peaks: bool = Field(False, description="Also return the table of peaks.")
    max_peaks: Capacity | None = Field(
        None,
        description="Keep at most this many peaks in each event and sector. Later peaks count as overflow.",
    )
    max_clusters: Capacity | None = Field(
        None,
        description="Keep at most this many clusters in each event and sector. Later clusters count as "
        "overflow.",
    )
    gain_map: TableInput = Field(
        None,
        description="A table with the columns sector, row, pad and gain. A pad that is not listed has the "
        "gain 1.",
    )
    pad_layout: TableInput = Field(
        None,
        description="A table with the columns row, n_pads and optionally sector. It replaces ALICE's pad "
        "rows.",
    )
