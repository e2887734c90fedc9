"""Every benchmark that needs no GPU, one after another, each in a process of its own."""

import subprocess
import sys

BENCHMARKS = [
    "pixels",
    "untuned",
    "threads",
    "timepix3",
    "reconstruction",
    "imaging",
    "tpc",
    "resolve",
    "files",
    "streaming",
    "interfaces",
    "service",
    "streams",
    "dashboard",
]

failed = []
for name in sys.argv[1:] or BENCHMARKS:
    print(f"## python -m benchmarks.{name}\n", flush=True)
    if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"]).returncode:
        failed.append(name)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
