"""What needs no token: health, metrics and the dashboard's files."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse, JSONResponse, PlainTextResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST

from whale.api.errors import ApiError, documented
from whale.api.form import describe_form
from whale.api.jobs import disk
from whale.api.routes.parameters import TheService
from whale.api.schemas.common import DiskSpace, Health
from whale.inputs.units import format_size
from whale.store import database

_DASHBOARD = Path(__file__).parents[1] / "dashboard"
# Whoever has the page's token can run code, so the page runs and contacts nothing but this service.
_POLICY = (
    "default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data: blob:; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
)
_HEADERS = {"Cache-Control": "no-cache", "Content-Security-Policy": _POLICY}

router = APIRouter(tags=["service"])


@router.get("/healthz", responses=documented(503))
def get_health(request: Request, service: TheService) -> Health:
    """503 while the disk is full, or the database does not answer."""
    try:
        space = service.site.disk()
    except OSError as error:
        raise ApiError(503, f"The disk that holds the jobs' files cannot be read: {error.strerror}.") from None
    if space.is_full:
        raise ApiError(503, f"{disk.FULL} {format_size(space.free_bytes)} of {format_size(space.total_bytes)} is free.")
    try:
        database.check()
    except database.StoreError:
        # The cause names the database, and this route needs no token.
        raise ApiError(503, "The database does not answer. The service's log has the cause.") from None
    return Health(status="ok", version=request.app.version, disk=DiskSpace(**space._asdict()))


@router.get("/metrics", response_class=PlainTextResponse)
def get_metrics(service: TheService) -> Response:
    """In Prometheus's text format."""
    return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)


@router.get("/", include_in_schema=False)
async def get_dashboard() -> FileResponse:
    return FileResponse(_DASHBOARD / "index.html", headers=_HEADERS)


@router.get("/form.json", include_in_schema=False)
def get_form() -> JSONResponse:
    return JSONResponse(describe_form(), headers=_HEADERS)


class _Revalidated(StaticFiles):
    """Browsers ask whether a file has changed, so that an upgrade never mixes old scripts with new."""

    def file_response(self, *args: Any, **kwargs: Any) -> Response:
        response = super().file_response(*args, **kwargs)
        response.headers.update(_HEADERS)
        return response


def install(app: FastAPI) -> None:
    app.include_router(router)
    app.mount("/static", _Revalidated(directory=_DASHBOARD))
