"""The column sets that known programs write. A column of a matching layout is never an unknown column."""

from typing import NamedTuple


class Layout(NamedTuple):
    """A column set. Names are space-separated, in lower case and without punctuation."""

    name: str
    required: str
    """The layout applies only if the input has all these columns."""
    optional: str = ""
    roles: tuple[tuple[str, str], ...] = ()
    """Roles whose column is not the first of the detector's aliases."""
    fine_time: str | None = None
    """The column that counts back from the time in steps of 1.5625 ns. The time counts 25 ns."""
    charge_code: str | None = None
    """The charge column whose encoding changes a default. See ``ReadSettings.resolve_defaults``."""
    is_single_event: bool = False
    """A file with no event column is one event. The layout applies only once the module is settled."""


LAYOUTS = (
    Layout(
        "pybar",
        "eventnumber relativebcid column row tot",
        "triggernumber triggertimestamp lvl1id bcid tdc tdctimestamp triggerstatus servicerecord eventstatus",
        charge_code="tot",
    ),
    Layout("beam_telescope_analysis", "eventnumber frame column row charge"),
    Layout(
        "eutelescope",
        "euevt iden col row",
        "tot lv1 npixhits clusterid",
        roles=(("event", "euevt"), ("module", "iden")),
    ),
    Layout(
        "tpx3-daq",
        "x y toa tot ftoa toaextension toacombined",
        "dataheader header hitindex eventcounter hitcounter scanparamid chunkstarttime itot shuttertimer",
        roles=(("time", "toacombined"),),
        fine_time="ftoa",
    ),
    Layout("t3pa", "matrixindex toa tot ftoa overflow", fine_time="ftoa"),
    Layout("libkatherine", "toa ftoa", "hitcount eventcount integraltot", fine_time="ftoa"),
    Layout("acts", "channel0 channel1", "measurementid hitid", is_single_event=True),
    Layout("trackml", "ch0 ch1", "measurementid hitid x y z", is_single_event=True),
    Layout("hitmill", "size charge x y", "sigmax sigmay xmin xmax ymin ymax seedx seedy seedcharge"),
)
