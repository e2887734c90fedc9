"""The settings that say how to read an input."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from hitmill.schemas.formats import get_format

TableInput = Annotated[Any, Field(exclude=True, json_schema_extra={"format": "table"})]
"""A setting whose value is a table, in any form that hits may take. Over HTTP it is a multipart field."""


def _parse_columns(value: Any) -> Any:
    """Parse JSON, or ``x=col,event=,module=layer+ladder``."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        try:
            return json.loads(value)
        except RecursionError:
            raise ValueError("is nested too deeply") from None
    columns: dict[str, str | list[str] | None] = {}
    for pair in filter(str.strip, value.split(",")):
        role, equals, names = (part.strip() for part in pair.partition("="))
        if not equals:
            raise ValueError("write ROLE=NAME, as in x=col,y=row; ROLE= alone means no such column")
        columns[role] = names.split("+") if "+" in names else names or None
    return columns


ColumnParts = Annotated[tuple[str, ...], Field(min_length=1, max_length=8)]
Columns = Annotated[dict[str, str | ColumnParts | None], BeforeValidator(_parse_columns)]


class ReadSettings(BaseModel):
    """The settings that every detector has."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    columns: Columns = Field(
        default_factory=dict,
        description="The input column of each role, as in x=col,module=layer+ladder. event= states that "
        "there is no event column, and ignore=NAME marks a column that has no role.",
    )
    format: Annotated[str, AfterValidator(lambda name: get_format(name).name)] | None = Field(
        default=None,
        description='The format of the input files, such as "frames". By default it is detected from the '
        "first bytes and the extension of each file.",
    )
    table: str | None = Field(
        default=None,
        description='The table to read in an HDF5, ROOT or .npz file. By default the one called "Hits", or '
        "else the only one with the required columns.",
    )
    decimal: Literal[".", ","] | None = Field(
        default=None,
        description="The decimal mark of a text file. Needed only if the file's numbers, such as 1,234, are "
        "ambiguous.",
    )
    separate_files: bool = Field(
        default=False, description="Treat the files as separate runs, not as parts of one run."
    )
    file_role: Literal["module"] | None = Field(
        default=None,
        description='With "module", each file is one plane. Its index in the list becomes its module, and '
        "the event numbers are kept.",
    )

    @property
    def relative_cost(self) -> float:
        """The work per hit, relative to that of the default settings."""
        return 1.0

    @property
    def float_roles(self) -> tuple[str, ...]:
        """The integer roles whose columns may be floats under these settings."""
        return ()

    def resolve_defaults(self, layout: str) -> Self:
        """Return these settings with the defaults for a charge column in the encoding of ``layout``."""
        return self

    def get_needed_roles(self, is_clustering: bool) -> tuple[tuple[str, str], ...]:
        """Return each optional column role that a setting depends on, with that setting's name."""
        return ()


class RawSettings(ReadSettings):
    """How to decode raw Timepix3 files."""

    layout: Literal["auto", "single", "quad", "chips"] = Field(
        default="auto",
        description='The arrangement of the chips. "single": one chip, not shifted. "quad": four chips '
        'joined into one sensor. "chips": each chip is a module. "auto": "chips" for .t3pa; otherwise '
        '"single" if the run has only chip 0, and "quad" if it has others.',
    )
    chip_gap: int = Field(
        default=0, ge=0, le=256, description="The number of pixels between the chips of a quad."
    )
    flip_y: bool = Field(default=False, description="Count y from the opposite edge of the sensor.")
    tdc: Literal["auto", "tdc1-rising", "tdc1-falling", "tdc2-rising", "tdc2-falling", "none"] = Field(
        default="auto",
        description='The kind of TDC edge from which tof is measured. "auto" selects the first kind that '
        "the run has, with TDC1 before TDC2 and rising before falling.",
    )
    whole_chunks: bool = Field(
        default=False,
        description="Accept a truncated file, and drop its incomplete last chunk (.tpx3) or word (.raw).",
    )
    allow_pauses: bool = Field(
        default=False,
        description="Read an unexplained step back of a raw file's clock as a pause. By default it is an "
        "error, because it may be a counter reset.",
    )


def get_table_settings(model: type[BaseModel]) -> list[str]:
    """Return the names of the settings of ``model`` that take a table."""
    extras = {name: field.json_schema_extra for name, field in model.model_fields.items()}
    return [
        name for name, extra in extras.items() if isinstance(extra, dict) and extra.get("format") == "table"
    ]
