from support.service import processes, service  # noqa: F401
