from support.batches import set_batch_rows  # noqa: F401
from support.service import service  # noqa: F401
