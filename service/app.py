"""Assembles the FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from fastapi import FastAPI

from hitmill.schemas.deployment import Deployment
from hitmill.schemas.version import VERSION
from hitmill.service import dashboard, problems
from hitmill.service.auth_middleware import AuthMiddleware
from hitmill.service.background_tasks import run_garbage_collector, run_reaper
from hitmill.service.context import Context
from hitmill.service.routes import images, jobs, monitoring, results, streams, submit

THREAD_COUNT = 32


def create_app(deployment: Deployment, token: str | None, *, is_loopback: bool) -> FastAPI:
    """Return the API's application.

    Args:
        deployment: The settings.
        token: The bearer token that requests need, or None for no authentication.
        is_loopback: Whether the API listens on loopback, where it rejects a foreign Host or Origin.
    """
    app = FastAPI(
        title="hitmill",
        summary="Digitised particle-detector hits in, clusters out.",
        version=VERSION,
        lifespan=_manage_lifespan,
        responses=problems.DOCUMENTED_RESPONSES,
        docs_url=None,  # FastAPI's page loads a third party's script. The dashboard serves /docs.
        redoc_url=None,
    )
    app.state.context = Context(deployment)
    for routes in (submit, streams, results, images, jobs, monitoring):
        app.include_router(routes.router)
    dashboard.mount(app)
    problems.register_error_handlers(app)
    allowed_hosts = deployment.allowed_hosts if is_loopback else None
    app.add_middleware(AuthMiddleware, token=token, allowed_hosts=allowed_hosts)
    return app


@asynccontextmanager
async def _manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
    context: Context = app.state.context
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(THREAD_COUNT))
    coroutines = (context.completions.listen(), run_reaper(context), run_garbage_collector(context))
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    yield
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
    await context.store.connection.close_async()
    context.store.close()
