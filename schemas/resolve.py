"""The settings of the track merger's resolve step."""

from pydantic import BaseModel, ConfigDict, Field

NOMINAL_FIELD_T = 0.500668


class ResolveSettings(BaseModel):
    """The settings of ``hitmill.resolve``."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    magnetic_field_t: float = Field(
        NOMINAL_FIELD_T,
        ge=-1000,
        le=1000,
        description="The magnetic field in tesla, which decides whether a particle is slow enough to spiral. "
        "Its sign does not matter.",
    )
