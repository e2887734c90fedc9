"""The dashboard: its static files, and the routes that only it uses."""

from fastapi import FastAPI

from hitmill.service.dashboard import assets, forms, live, plots


def mount(app: FastAPI) -> None:
    """Add the dashboard's routes and static files to ``app``."""
    for routes in (plots, live, forms, assets):
        app.include_router(routes.router)
    assets.mount_static_files(app)
