"""Creates the detector that a settings model names. ``schemas.settings.DETECTORS`` lists the models."""

from functools import cache
from pkgutil import resolve_name

from hitmill.detectors.base import Detector
from hitmill.readers import Hits

_load_class = cache(resolve_name)


def create_detector(source: Hits) -> Detector:
    """Return the detector for the input that ``source`` belongs to, importing its package on first use.

    Raises:
        InputError: A table that the settings name, such as a mask, cannot be used.
    """
    detector: Detector = _load_class(source.settings.spec.implementation)(source)
    return detector
