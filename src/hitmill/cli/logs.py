"""The service's log: one line for each record, as JSON or text. Both escape line breaks in users' text."""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from hitmill.schemas.deployment import Deployment

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "data", "color_message"}
_encode_json = json.JSONEncoder(default=str).encode


def configure_logging(deployment: Deployment, process: str) -> None:
    """Send this process's log records to the standard error, with the field ``process``."""
    is_text = deployment.log_format == "text" or (deployment.log_format == "auto" and sys.stderr.isatty())
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(process, is_text))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _get_level(deployment)), force=True)
    logging.getLogger("hitmill").setLevel(_get_level(deployment))
    logging.captureWarnings(True)
    # No line shows these fields. The "Optimization" section of Python's logging HOWTO lists the switches.
    logging.logThreads = logging.logMultiprocessing = logging.logAsyncioTasks = False  # type: ignore[attr-defined]
    logging._srcfile = None


def _get_level(deployment: Deployment) -> int:
    return logging.getLevelNamesMapping()[deployment.log_level.upper()]


class _Formatter(logging.Formatter):
    def __init__(self, process: str, is_text: bool) -> None:
        super().__init__()
        self._process, self._is_text = process, is_text

    def format(self, record: logging.LogRecord) -> str:
        timestamp, level = datetime.fromtimestamp(record.created, UTC), record.levelname.lower()
        extra: dict[str, Any] = {
            name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES
        }
        if record.exc_info:
            extra["traceback"] = self.formatException(record.exc_info)
        if self._is_text:
            fields = "".join(f" {name}={value}" for name, value in extra.items() if name != "action")
            line = f"{timestamp.astimezone():%H:%M:%S} {self._process} {level}: {record.getMessage()}{fields}"
            return line if line.isprintable() else ascii(line)[1:-1]
        standard_fields = {
            "time": timestamp.isoformat(),
            "level": level,
            "process": self._process,
            "pid": record.process,
        }
        return _encode_json({**standard_fields, "message": record.getMessage(), **extra})
