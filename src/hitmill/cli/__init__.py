"""The ``hitmill`` command. A subcommand is imported only when it runs, so that --help starts quickly."""

import atexit
import gc
import sys
from importlib import import_module

import click

from hitmill.schemas.errors import HitmillError, InputError

EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INCOMPLETE = 1, 2, 3

# The command of each name is `command` in the module of that name.
COMMANDS = {
    "cluster": "Turn files of hits into a file of clusters.",
    "image": "Turn files of hits into an image or a time-of-flight stack.",
    "watch": "Cluster the files of a directory while a camera writes them.",
    "resolve": "Join track segments into tracks.",
    "simulate": "Write a simulated workload.",
    "hot-pixels": "Find noisy pixels and write them as a mask.",
    "plot": "Write a self-contained HTML report of plots.",
    "jobs": "List, download, cancel and delete the jobs of a service.",
    "serve": "Run Redis, the API and the workers on this machine.",
    "api": "Run the HTTP API alone.",
    "worker": "Run one worker.",
    "devices": "List the devices and each kernel's launch plan.",
    "tune": "Find and store the best launch geometry for this GPU.",
}


class LazyGroup(click.Group):
    """Imports a subcommand when it is invoked, and turns errors into a message and an exit status."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = import_module(f"hitmill.cli.{cmd_name.replace('-', '_')}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))

    def invoke(self, ctx: click.Context) -> None:
        try:
            super().invoke(ctx)
        except HitmillError as error:
            from hitmill.cli.messages import echo_error

            echo_error(error)
            sys.exit(EXIT_BAD_INPUT if isinstance(error, InputError) else EXIT_FAILED)
        except click.UsageError as error:
            from hitmill.schemas.columns import escape_text

            # click quotes some arguments without repr, and a shell pattern may match any file name.
            if error.format_message().replace("\n", "").isprintable():
                raise
            raise click.UsageError(escape_text(error.format_message()), error.ctx) from None


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="hitmill")
def main() -> None:
    """Turn digitised particle-detector hits into clusters."""
    atexit.register(gc.freeze)  # The final collection of Numba's objects takes longer than a small job.
