"""The API's listening socket, and the token that it requires."""

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from tempfile import NamedTemporaryFile

import click

from hitmill.schemas.deployment import Deployment
from hitmill.schemas.errors import HitmillError

BACKLOG = 2048


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate ``command`` with the options that ``hitmill api`` and ``hitmill serve`` share."""
    for option in (
        click.option(
            "--api-processes",
            type=int,
            help="The number of API processes.  [default: one for every two cores, at most 4]",
        ),
        click.option(
            "--data-dir",
            type=click.Path(path_type=Path),
            help="The directory for the jobs and the token.  [default: ~/.local/share/hitmill]",
        ),
        click.option(
            "--port", type=int, help="The port to listen on. 0 selects a free port.  [default: 8000]"
        ),
        click.option(
            "--host",
            help="The address to listen on. Any address but loopback requires a token.  [default: 127.0.0.1]",
        ),
    ):
        command = option(command)
    return command


def create_listener(deployment: Deployment) -> socket.socket:
    """Return a socket that listens on the deployment's host and port, or raise ``HitmillError``."""
    family = socket.AF_INET6 if ":" in deployment.host else socket.AF_INET
    try:
        return socket.create_server((deployment.host, deployment.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise HitmillError(
            f"Cannot listen on {deployment.host}:{deployment.port}: {error.strerror}. Pass another --port."
        ) from None


def format_url(listener: socket.socket) -> str:
    """Return the HTTP URL of a listening socket."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    """Return whether only this machine can connect to ``listener``."""
    return ip_address(listener.getsockname()[0]).is_loopback


def get_api_token(deployment: Deployment, listener: socket.socket) -> str | None:
    """Return the token that requests need, if any. A generated token is stored and printed.

    Raises:
        HitmillError: The token file cannot be written, or is empty.
    """
    if deployment.api_token:
        return deployment.api_token.get_secret_value()
    if is_loopback(listener):
        return None
    token = _load_or_create_token(deployment.data_dir / "token")
    click.echo(f"The API token, kept in {deployment.data_dir / 'token'}, is {token}")
    return token


def _load_or_create_token(path: Path) -> str:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # A hard link is atomic, so API replicas that start together agree on one token.
        with NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            print(secrets.token_urlsafe(32), file=temporary_file, flush=True)
            path.hardlink_to(temporary_file.name)
        token = path.read_text().strip()
    except OSError as error:
        raise HitmillError(f"Cannot store a token in {path}: {error}. Set HITMILL_API_TOKEN.") from None
    if not token:
        raise HitmillError(f"{path} is empty. Delete it to generate a new token.")
    return token
