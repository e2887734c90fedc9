"""Copies the output of ``hitmill serve``, and sends a simulated batch to the address that it names."""

import os
import re
import signal
import sys
import threading

import hitmill

EVENT_COUNT = 2


def send_batch(url: str, token: str | None) -> None:
    from hitmill.simulate.pixels import generate

    hits = generate("cms_pu50", 0, EVENT_COUNT)
    print(f"Sending {len(hits):,} simulated CMS pixel hits. After an install the kernels compile first.")
    try:
        with hitmill.Client(url, token) as client:
            result = client.cluster(hits, detector="cms-phase1")
    except hitmill.HitmillError as error:
        print(f"The simulated batch failed: {error}", file=sys.stderr)
        return
    counters = result.counters.model_dump(exclude={"overflows"})
    lines = [
        f"The batch came back from a worker on {result.device}:",
        *(f"  {name:<18}{count:>9,}" for name, count in counters.items()),
        f"The dashboard is at {url}/ and the HTTP API is described at {url}/docs. Ctrl-C stops the service.",
    ]
    print("\n".join(lines))


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # This process exits when the service closes its output.
    sys.stdout.reconfigure(line_buffering=True)
    token = None
    for line in sys.stdin:
        print(line, end="")
        if token_line := re.match(r"The API token.* is (\S+)$", line):
            token = token_line[1]
        if listening := re.match(r"hitmill is listening on (\S+)", line):
            url = listening[1].replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
            threading.Thread(target=send_batch, args=(url, token)).start()
    os._exit(0)  # The batch may still be waiting for the service that has exited.


if __name__ == "__main__":
    main()
