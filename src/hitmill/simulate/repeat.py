"""Makes a large workload by repeating a small one, which is far faster than simulating it."""

import numpy as np
import pyarrow as pa


def repeat_events(hits: pa.Table, rows: int) -> pa.Table:
    """Return exactly ``rows`` hits: copies of the non-empty ``hits``, each with new ``event`` ids."""
    copy_count = -(-rows // len(hits))
    columns = {name: np.tile(hits[name].to_numpy(), copy_count)[:rows] for name in hits.column_names}
    event = columns["event"]
    event += np.repeat(np.arange(copy_count, dtype=event.dtype) * (event.max() + 1), len(hits))[:rows]
    return pa.table(columns)
