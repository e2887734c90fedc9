from support.service import processes  # noqa: F401
from support.store import open_store, server  # noqa: F401
