"""Exact, fast clustering of particle-detector hits.

Names are imported when first used, so that the command starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hitmill.client import Client as Client
    from hitmill.hot_pixels import find_hot_pixels as find_hot_pixels
    from hitmill.images.files import read_image as read_image
    from hitmill.pipeline.api import cluster as cluster
    from hitmill.pipeline.api import cluster_file as cluster_file
    from hitmill.pipeline.images import image_file as image_file
    from hitmill.pipeline.streams.api import cluster_stream as cluster_stream
    from hitmill.readers import read as read
    from hitmill.result import Result as Result
    from hitmill.result import Tracks as Tracks
    from hitmill.schemas.errors import DeviceError as DeviceError
    from hitmill.schemas.errors import HitmillError as HitmillError
    from hitmill.schemas.errors import InputError as InputError
    from hitmill.schemas.errors import ServiceError as ServiceError
    from hitmill.tracks import resolve as resolve

_MODULE_NAMES = {
    "Client": "client",
    "cluster": "pipeline.api",
    "cluster_file": "pipeline.api",
    "image_file": "pipeline.images",
    "read_image": "images.files",
    "find_hot_pixels": "hot_pixels",
    "cluster_stream": "pipeline.streams.api",
    "resolve": "tracks",
    "read": "readers",
    "Result": "result",
    "Tracks": "result",
    "DeviceError": "schemas.errors",
    "HitmillError": "schemas.errors",
    "InputError": "schemas.errors",
    "ServiceError": "schemas.errors",
}
__all__ = list(_MODULE_NAMES)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_NAMES:
        raise AttributeError(f"module 'hitmill' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"hitmill.{_MODULE_NAMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return __all__
