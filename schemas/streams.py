"""The options and limits of a stream: one run that arrives in numbered batches."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from hitmill.schemas.settings import validate_model

MAX_LOOK_AHEAD_BYTES = 64 * 2**20
"""The look-ahead of a raw run ends after this many bytes, whatever detector time they span."""


class StreamOptions(BaseModel):
    """A stream's options besides its detector's settings. They decide only whether it fails."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    max_lateness: float = Field(
        default=1e7,
        ge=0,
        description="How far a hit or a TDC edge may precede the latest hit of earlier batches, in the unit "
        "of the time column. The default is 10 ms in ns. A hit that is later than this fails the stream. "
        "Each cluster is delayed by this much detector time.",
    )
    look_ahead: float = Field(
        default=2e9,
        ge=0,
        description="The detector time in ns, at the start of a raw run, from which its layout, TDC edge "
        "and clock origin are inferred. At most 64 MiB are used. The first cluster is output after that.",
    )


class ServiceStreamOptions(StreamOptions):
    """The options of a stream on the service."""

    idle_timeout_s: float = Field(
        default=3600,
        gt=0,
        le=1e7,
        description="On the service: end the stream as abandoned after this many seconds without a batch.",
    )


def split_stream_options[Options: StreamOptions](
    model: type[Options], raw_settings: Mapping[str, Any]
) -> tuple[Options, dict[str, Any]]:
    """Return the options of ``model`` among ``raw_settings``, and the remaining settings.

    Raises:
        InputError: An option is invalid.
    """
    settings = dict(raw_settings)
    options = {name: value for name in model.model_fields if (value := settings.pop(name, None)) is not None}
    return validate_model(model, options, "a stream"), settings
