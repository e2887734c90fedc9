"""Every size at which the pipeline changes how it reads, splits or holds an input."""

CPU_BATCH_ROWS = 10**6
GPU_BATCH_ROWS = 2**22

GPU_FILE_BATCH_ROWS = 2**23
"""A GPU's batch size from files to memory. Each boundary of a file costs several waits for the device."""

WRITER_BATCH_ROWS = 500_000
"""The CPU's batch size when memory must stay bounded.

It is just below 2**19, so the readers do not copy the usual blocks of 2**18 rows into larger ones.
"""

WRITER_ACTIVE_ROWS = 1_500_000
"""When memory must stay bounded, concurrent batches hold at most this many rows, or are two."""

MAX_BATCH_ROWS = 2**27
"""A larger batch is halved, which keeps it within what the kernels can index."""

MAX_CONCURRENCY = 8
"""The limit on concurrent batches of a file or on a GPU. One reader, or one bus, can feed no more."""

STREAMING_BYTES = 2**24
"""From this size on, ``cluster`` processes files while it reads them, and ``auto`` selects a GPU."""

ZERO_COPY_STREAMING_BYTES = 2**28
"""The same for a format that needs no decoding, where batches only serve to report progress."""

SPILL_BYTES = 2**27
"""Results that wait for an open cluster go to disk once this much is waiting."""

PLANNING_BLOCK_ROWS = 2**18
"""The granularity at which the rows of a job's parts are located."""

PROBE_ROWS = 2**14
"""The rows on each side of a cut from which the time range of a GPU batch is estimated."""

MAX_OVERLAP_FRACTION = 1 / 128
"""Linking this fraction of a block's hits a second time costs about as much as copying the block."""

LABEL_HEADROOM = 1.125
"""The labels of files are allocated for this multiple of the hit count that their first block suggests."""

MAX_ESTIMATED_LABELS = 2**28
"""Above this estimate, which reserves 1 GiB of address space, the labels wait for the exact hit count."""
