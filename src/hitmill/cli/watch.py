"""``hitmill watch``: cluster the files of a directory while a camera writes them."""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hitmill.cli.messages import echo, show_notices
from hitmill.cli.options import (
    FILE,
    Command,
    add_device_options,
    add_json_option,
    add_server_options,
    create_client,
)
from hitmill.cli.outputs import report_clusters
from hitmill.cli.settings import add_setting_options, get_settings
from hitmill.schemas.errors import InputError
from hitmill.schemas.settings import DETECTORS
from hitmill.schemas.streams import StreamOptions

if TYPE_CHECKING:
    from hitmill.cli.watch_runs import Checkpoint

POLL_INTERVAL_S = 0.2
SECONDS = click.FloatRange(0)


@click.command(cls=Command)
@click.argument("directory", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("-o", "--output", required=True, type=FILE, help="A directory for Parquet files of clusters.")
@click.option("--pattern", metavar="GLOB", help="The files to read. By default, those of any format of hits.")
@click.option(
    "--settle",
    "settle_s",
    type=SECONDS,
    default=5,
    metavar="SECONDS",
    help="Take the last file once it has not grown for this long. Default: 5.",
)
@click.option(
    "--close-after",
    "close_after_s",
    type=SECONDS,
    metavar="SECONDS",
    help="End the run once no file has changed for this long. By default it stays open.",
)
@add_device_options
@add_server_options
@add_json_option
@add_setting_options(StreamOptions)
@add_setting_options(*DETECTORS.values())
def command(
    directory: Path,
    output: Path,
    pattern: str | None,
    settle_s: float,
    close_after_s: float | None,
    device: str,
    threads: int | None,
    server: str | None,
    name: str | None,
    tags: tuple[str, ...],
    as_json: bool,
    **options: Any,
) -> None:
    """Cluster the files of DIRECTORY as one run, in natural order, while a camera writes them.

    A file is taken once a later one exists or it has stopped growing. After Ctrl-C or a crash, the same
    command resumes the run. The last clusters are written when the run ends, see --close-after.
    """
    from hitmill.cli.watch_directory import DirectoryFollower
    from hitmill.cli.watch_runs import RemoteRun, WatchRun
    from hitmill.client.http import redact_url

    settings, client = get_settings(options), create_client(server, name, tags, device, threads)
    follower = DirectoryFollower(directory, pattern, settings.get("format"), settle_s)
    if output.resolve() == directory.resolve():
        raise InputError("--output must not be the directory that is watched.")
    request = {"directory": directory.resolve(), "server": redact_url(server or ""), **settings}
    with _open_checkpoint(output, {key: str(value) for key, value in request.items()}) as checkpoint:
        arguments = output, checkpoint, follower, settings
        run: WatchRun
        if client:
            run = RemoteRun(*arguments, client=client, name=name or directory.resolve().name, tags=tags)
        else:
            from hitmill.cli.watch_local import LocalRun  # It loads the kernels.

            run = LocalRun(*arguments, device=device, threads=threads)
        with show_notices():
            while not checkpoint.is_closed:
                run.process_batches()
                if batches := follower.find_batches(checkpoint.taken):
                    run.add_batches(batches)
                    echo(f"reading {batches[0].name}; {checkpoint.row_count:,} clusters are written")
                elif close_after_s is None or follower.idle_s is None or follower.idle_s < close_after_s:
                    time.sleep(POLL_INTERVAL_S)
                elif not checkpoint.taken:
                    raise InputError(f"{directory} has no file of hits. Check --pattern.")
                else:
                    checkpoint.is_closed = True
                    run.save_checkpoint()
            outcome = run.close_run()
        if follower.find_batches(checkpoint.taken) or follower.idle_s is None:
            raise InputError(
                f"The run in {output} has been closed, so it lacks the newer files of {directory}."
            )
    report_clusters(outcome, output, as_json)


@contextmanager
def _open_checkpoint(output: Path, request: dict[str, str]) -> Iterator["Checkpoint"]:
    """Lock ``output``, and yield its checkpoint, or a new one if nothing has been read into it."""
    from hitmill.cli.watch_runs import CHECKPOINT_NAME, STATE_DIRECTORY_NAME, Checkpoint

    state_directory = output / STATE_DIRECTORY_NAME
    try:
        if not state_directory.exists() and output.exists() and any(output.iterdir()):
            raise InputError(f"{output} is neither empty nor an output of `hitmill watch`.")
        state_directory.mkdir(parents=True, exist_ok=True)
        lock = (state_directory / "lock").open("w")
    except OSError as error:
        raise InputError(f"cannot use {output} as a directory: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another `hitmill watch` is writing to {output}.") from None
        path, checkpoint = state_directory / CHECKPOINT_NAME, Checkpoint(request=request)
        stored = Checkpoint.model_validate_json(path.read_bytes()) if path.exists() else checkpoint
        if stored.request == request:
            checkpoint = stored
        elif stored.row_count:
            changed = min(key for key, _ in stored.request.items() ^ request.items())
            raise InputError(
                f"{output} holds a run with {changed}={stored.request.get(changed)}. Repeat its options to "
                "resume it, or choose another --output."
            )
        yield checkpoint
