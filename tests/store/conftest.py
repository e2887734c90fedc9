from support.store import open_store, server  # noqa: F401
