"""The errors that hitmill raises. Each message says where, what was found and what to do."""


class HitmillError(Exception):
    """Base of every error that hitmill raises on purpose."""


class InputError(HitmillError, ValueError):
    """The hits or the settings cannot be used as they are."""


class DeviceError(HitmillError):
    """The requested device is absent or has failed."""


class ServiceError(HitmillError):
    """The service cannot be reached, rejected a request or could not finish a job."""
