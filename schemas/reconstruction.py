"""The cuts and estimators of a clustering pass, and the settings of a further pass over its clusters."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CHARGE = 1e100  # Far below where a sum of charge times distance squared would overflow.
MAX_POSITION = 1e50
MAX_STAGES = 8
CHARGE_SETTINGS = ("min_charge", "min_seed_charge", "max_charge", "min_hit_charge", "time_walk")

Charge = Annotated[int | float, Field(ge=0, le=MAX_CHARGE)]
MinCharge = Annotated[Charge, Field(description="Keep a cluster if its charge is at least this.")]
TimeWindow = Annotated[
    Annotated[int | float, Field(ge=0, le=1e100)] | None,
    Field(
        description="Link two hits only if their times differ by at most this, in the unit of the time "
        "column."
    ),
]
Count = Annotated[int, Field(lt=2**63)]
Radius = Annotated[float, Field(ge=0, le=MAX_POSITION)]
WalkConstant = Annotated[float, Field(ge=-1e100, le=1e100)]


def _parse_pairs(value: Any) -> Any:
    """Parse JSON, or ``name=value,name=value``."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(("{", "[")):
        try:
            return json.loads(value)
        except RecursionError:
            raise ValueError("is nested too deeply") from None
    pairs = [[part.strip() for part in pair.split("=")] for pair in value.split(",") if pair.strip()]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError("write NAME=VALUE pairs with commas between them, or JSON")
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError("has a name twice; separate stages with a semicolon")
    return fields


def _parse_stages(value: Any) -> Any:
    """Parse JSON, or the pairs of each stage with semicolons between the stages."""
    if isinstance(value, str):
        is_json = value.lstrip().startswith(("{", "["))
        value = (
            _parse_pairs(value) if is_json else list(map(_parse_pairs, filter(str.strip, value.split(";"))))
        )
    return [value] if isinstance(value, dict) else value


class TimeWalk(BaseModel):
    """A hit is recorded a / (charge + b) + c too late."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    a: WalkConstant
    b: WalkConstant
    c: WalkConstant


class ClusterSettings(BaseModel):
    """The settings that every pass has, over hits or over clusters."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    radius: Radius | None = Field(
        None,
        description="Link hits that are at most this many pixels apart. It replaces reach_x, reach_y and "
        "connectivity, and allows float positions.",
    )
    time_window: TimeWindow = None
    min_hit_charge: Charge | None = Field(
        None,
        description="Ignore hits with less charge than this, after calibration. With it, negative charges "
        "are valid input.",
    )
    min_seed_charge: Charge = Field(
        0, description="Keep a cluster if one of its hits has at least this charge."
    )
    min_charge: MinCharge = 0
    max_charge: Charge | None = Field(None, description="Keep a cluster if its charge is at most this.")
    min_size: Count = Field(1, ge=1, description="Keep a cluster if it has at least this many hits.")
    max_size: Count | None = Field(None, ge=1, description="Keep a cluster if it has at most this many hits.")
    weighting: Literal["charge", "none"] = Field(
        "charge",
        description='The weight of a hit in the centroid and the width. "none" gives the plain mean. The '
        "charge is summed either way.",
    )
    weight_offset: Annotated[int | float, Field(ge=0, le=2**31)] | None = Field(
        None,
        description="Added to each hit's charge in its weight only. By default 0, but 1 for pyBAR's "
        "uncalibrated ToT, whose code 0 is a real hit.",
    )
    time_walk: Annotated[TimeWalk | None, BeforeValidator(_parse_pairs)] = Field(
        None,
        description="The constants of the time-walk correction, as in a=778,b=4,c=-9. It subtracts a / "
        "(charge + b) + c from each hit's time.",
    )
    time_estimator: Literal["earliest", "seed"] = Field(
        "earliest",
        description="The hit whose corrected time becomes the cluster's time: the earliest, or the seed, "
        "which has the highest charge.",
    )
    shape: bool = Field(
        False, description="Add each cluster's width, bounding box and seed hit to the cluster table."
    )

    @model_validator(mode="after")
    def _check_time_settings(self) -> Self:
        if self.time_window is None and (self.time_walk or self.time_estimator == "seed"):
            name = "time_walk" if self.time_walk else "time_estimator"
            raise ValueError(f"`{name}` needs `time_window`, without which clusters have no time")
        return self

    def find_charge_setting(self) -> str | None:
        """Return the name of a setting that is in use and needs a charge column, or None."""
        fields = vars(self)
        is_used = (name for name in CHARGE_SETTINGS if fields[name] != CHARGE_DEFAULTS[name])
        return next(is_used, "time_estimator" if self.time_estimator == "seed" else None)


CHARGE_DEFAULTS = {name: ClusterSettings.model_fields[name].default for name in CHARGE_SETTINGS}


class Stage(ClusterSettings):
    """A further pass, whose hits are the clusters of the pass before."""

    radius: Radius = Field(description="Link clusters whose centroids are up to this far apart.")


Stages = Annotated[
    Annotated[tuple[Stage, ...], Field(max_length=MAX_STAGES)] | None, BeforeValidator(_parse_stages)
]
