"""The counters that account for every hit of a call or job."""

from typing import Literal

from pydantic import BaseModel, Field

LISTED_OVERFLOWS = 100


class Overflow(BaseModel):
    """An event, or a sector of an event, that needed more entries than a capacity setting allows."""

    kind: Literal["peak", "cluster"]
    event: int | str
    sector: int | None = None
    needed: int
    capacity: int


class Counters(BaseModel):
    """The counts of one call or job. For pixels, the other ``hits_*`` counts add up to ``hits_in``."""

    hits_in: int = 0
    clusters: int = 0
    peaks: int = 0
    peak_overflow: int = 0
    cluster_overflow: int = 0
    overflows: list[Overflow] = Field(default_factory=list, description="The first 100, by event and sector.")
    hits_clustered: int = 0
    hits_invalid: int = 0
    hits_masked: int = 0
    hits_below_threshold: int = 0
    hits_duplicate: int = 0
    hits_cut: int = 0
    hits_overflow: int = 0

    @property
    def complete(self) -> bool:
        """False if a capacity setting dropped a peak or a cluster."""
        return not (self.peak_overflow or self.cluster_overflow)

    def add(self, other: "Counters") -> None:
        """Add the counts of ``other`` in place, and keep the first ``LISTED_OVERFLOWS`` overflows of both."""
        for name, value in vars(other).items():
            if value:
                setattr(self, name, getattr(self, name) + value)
        self.overflows.sort(key=lambda overflow: (overflow.event, overflow.sector or 0))
        del self.overflows[LISTED_OVERFLOWS:]
