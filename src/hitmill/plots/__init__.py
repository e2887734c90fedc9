"""The plots of a result, as shown by the dashboard, ``hitmill plot`` and ``Result.plot``.

The service imports this module for the web files and the format version, so it imports no array library.
"""

from importlib.metadata import distribution
from pathlib import Path

FORMAT_VERSION = 2
"""The version of the plots stored with a job. Increment it when they change, so that they are rebuilt."""

WEB_DIRECTORY = Path(__file__).with_name("web")


def get_plotly_script() -> Path:
    """Return the path of the JavaScript bundle in Plotly's Python package, without importing the package."""
    return Path(str(distribution("plotly").locate_file("plotly/package_data/plotly.min.js")))
