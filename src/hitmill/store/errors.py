"""The store's errors. Each class tells the caller whether a retry can succeed."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from redis import exceptions

from hitmill.schemas.errors import ServiceError

REDIS_FULL = "Redis is full. Delete jobs, wait until some expire, or raise its maxmemory."
DISK_FULL = "The blob store's disk is full. Delete jobs, wait until some expire, or free disk space."
QUEUE_FULL = "The queue is full (HITMILL_MAX_QUEUED_JOBS). Retry when the workers have finished some jobs."


class RedisUnavailableError(ServiceError):
    """Redis does not respond, or is temporarily unable to write."""


class BlobError(ServiceError):
    """The blob store cannot be read or written."""


class BlobUnavailableError(BlobError):
    """The blob store has a failure that may be transient."""


class CapacityError(ServiceError):
    """Redis, the blob store or the queue is full."""


class BlobNotFoundError(ServiceError):
    """A blob has been deleted or is corrupt."""


@contextmanager
def translate_redis_errors() -> Iterator[None]:
    """Raise redis-py's transient errors as ``RedisUnavailableError`` or ``CapacityError``."""
    try:
        yield
    except (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError) as error:
        raise RedisUnavailableError(f"Redis is unavailable: {error}") from error
    except TimeoutError as error:
        raise RedisUnavailableError("Redis is unavailable: the request timed out.") from error
    except exceptions.ResponseError as error:
        if "maxmemory" in str(error):
            raise CapacityError(REDIS_FULL) from error
        if "MISCONF" in str(error):
            raise RedisUnavailableError("Redis cannot write to its disk, which may be full.") from error
        raise


@contextmanager
def translate_blob_errors() -> Iterator[None]:
    """Raise an ``OSError`` as ``CapacityError``, ``BlobError`` or ``BlobUnavailableError``."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise CapacityError(DISK_FULL) from error
        is_permanent = isinstance(error, FileNotFoundError | PermissionError)
        error_type = BlobError if is_permanent else BlobUnavailableError
        raise error_type(f"The blob store cannot be accessed: {error}") from error
