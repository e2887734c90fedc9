from support.service import parts, service  # noqa: F401
