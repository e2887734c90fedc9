"""A toy detector and a toy file format. Each is what this module defines plus one registry entry."""

from typing import ClassVar, Literal

import numpy as np

from hitmill.detectors.base import BatchResult, Detector
from hitmill.readers.files import read_each_file
from hitmill.readers.source import Field, create_column_source
from hitmill.schemas.columns import EVENT_COLUMN, ColumnSpec
from hitmill.schemas.counters import Counters
from hitmill.schemas.detectors import DetectorSpec
from hitmill.schemas.formats import Format
from hitmill.schemas.reading import ReadSettings

SIGNATURE = b"CALO"
RECORD = np.dtype([("event", "<i8"), ("adc", "<i8")])


class CalorimeterSettings(ReadSettings):
    """A calorimeter in which each event is one cluster."""

    spec: ClassVar[DetectorSpec] = DetectorSpec(
        implementation=f"{__name__}:Calorimeter",
        columns={"event": EVENT_COLUMN, "energy": ColumnSpec("integer", ("energy", "adc"), is_required=True)},
        outputs=(),
    )

    detector: Literal["calorimeter"] = "calorimeter"
    min_energy: int = 0


class Calorimeter(Detector):
    partition_keys = sort_keys = ("event",)

    def __init__(self, source):
        self._min_energy = source.settings.min_energy

    def cluster_batch(self, batch, target, timer, with_labels):
        events, indices = np.unique(batch.columns["event"], return_inverse=True)
        if len(events):
            batch.verify_ranges({"event": (events[0], events[-1])})
        energies = np.bincount(indices, batch.columns["energy"])
        keep_mask = energies >= self._min_energy
        clusters = {"event": events[keep_mask], "energy": energies[keep_mask]}
        return BatchResult(
            Counters(hits_in=batch.hit_count, clusters=keep_mask.sum()), {"clusters": clusters}
        )


@read_each_file
def read_calo(file, request):
    """The signature, and then one ``RECORD`` for each hit."""
    with file.open() as stream:
        records = np.frombuffer(stream.read(), RECORD, offset=len(SIGNATURE))
    request.warnings.append(f"{np.count_nonzero(records['adc'] == 0)} dead channels")
    fields = tuple(Field(name, "integer") for name in RECORD.names)
    yield create_column_source(fields, {name: records[name] for name in RECORD.names})


CALO_FORMAT = Format(
    "calo",
    (".calo",),
    ("application/x-calo",),
    reader=f"{__name__}:read_calo",
    signature=SIGNATURE,
    default_detector="calorimeter",
)
