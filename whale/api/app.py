"""Put the routes together, and serve them."""

from __future__ import annotations

import asyncio
import gc
import logging
import socket
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from importlib import metadata

import anyio.to_thread
import uvicorn
from fastapi import Depends, FastAPI
from fastapi.security import HTTPBearer
from fastapi_offline import FastAPIOffline

from whale.api import errors
from whale.api.middleware import Guard, Observe
from whale.api.routes import deletion, jobs, labels, planning, reads, site, workbench
from whale.api.settings import Settings
from whale.api.state import Service
from whale.errors import InputError

# Plain routes run on these threads, and slow work on asyncio's. More would only fight over the interpreter's lock.
_READ_THREADS = 4


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_app: FastAPI) -> AsyncIterator[None]:
        anyio.to_thread.current_default_thread_limiter().total_tokens = _READ_THREADS
        service.start()
        try:
            yield
        finally:
            service.stop()

    app = FastAPIOffline(
        title="Whale planner",
        summary="Plans for Keras models on clusters, and jobs that train under them.",
        version=metadata.version("whale-planner"),
        redoc_url=None,
        lifespan=lifespan,
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.service = service
    errors.install(app)
    # `Guard` checks the token. This only describes it in the OpenAPI document.
    bearer = Depends(HTTPBearer(auto_error=False))
    for router in (reads.router, planning.router, workbench.router, labels.router, deletion.router, jobs.router):
        app.include_router(router, dependencies=[bearer], responses=errors.documented(401, 422, 503))
    site.install(app)
    app.add_middleware(Guard, token=service.settings.token)
    app.add_middleware(Observe, metrics=service.metrics)
    return app


class _Server(uvicorn.Server):
    service: Service

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # First, so that clients who wait for a search get their 202 and the connections can close.
        await asyncio.to_thread(self.service.stop)
        await super().shutdown(sockets)


def serve(settings: Settings, host: str, port: int, announce: Callable[[str], None]) -> None:
    """Serve until a signal comes. `announce` is given the address once connections are accepted."""
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("whale").setLevel(logging.INFO)
    service = Service(settings)
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host}:{port}: {error.strerror}. Choose another --port or --host."
        ) from None
    with listener:
        # Accepted connections inherit this. Without it, an answer's body waits for its header to be acknowledged.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        config = uvicorn.Config(
            create_app(service), log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=5
        )
        server = _Server(config)
        server.service = service
        shown = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        announce(f"http://{f'[{shown}]' if ':' in shown else shown}:{listener.getsockname()[1]}")
        gc.freeze()  # or each full collection would walk the imported libraries, and stall every request
        with suppress(KeyboardInterrupt):
            server.run([listener])
