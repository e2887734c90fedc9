"""Serves the page and its static files. They contain no data, so they require no token."""

from pathlib import Path

from fastapi import APIRouter, FastAPI, Response
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import FileResponse, RedirectResponse
from starlette.staticfiles import StaticFiles
from starlette.types import Scope

from hitmill.plots import WEB_DIRECTORY, get_plotly_script

STATIC_DIRECTORY = Path(__file__).with_name("static")
HEADERS = {
    # Browsers revalidate each file, so an upgrade cannot leave them with a mix of old and new modules.
    "Cache-Control": "no-cache",
    # Plotly uses inline styles, and data and blob URLs for heat maps and saved images.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; connect-src 'self'; "
    "style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
}
GZIP_LEVEL = 4

router = APIRouter(include_in_schema=False)


class _StaticFilesWithHeaders(StaticFiles):
    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        response.headers.update(HEADERS)
        return response


def mount_static_files(app: FastAPI) -> None:
    """Serve the pages' files, the plots' files and Plotly from ``app``, under ``/static``."""
    directories = {
        "/static/plotly": get_plotly_script().parent,
        "/static/plots": WEB_DIRECTORY,
        "/static": STATIC_DIRECTORY,
    }
    for prefix, directory in directories.items():
        # Some installers make a package's files symbolic links.
        files = _StaticFilesWithHeaders(directory=directory, follow_symlink=True)
        app.mount(prefix, GZipMiddleware(files, compresslevel=GZIP_LEVEL))


@router.get("/")
async def get_page() -> Response:
    """Return the dashboard's single HTML page."""
    return FileResponse(STATIC_DIRECTORY / "index.html", headers=HEADERS)


@router.get("/docs")
async def redirect_to_reference() -> Response:
    """Redirect to the dashboard's API page."""
    return RedirectResponse("./#/api")


@router.get("/favicon.ico")
async def get_icon() -> Response:
    """Return the icon, which browsers request for responses that are not HTML."""
    return FileResponse(STATIC_DIRECTORY / "icon.svg", headers=HEADERS)
