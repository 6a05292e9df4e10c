"""The parameters that several routes share."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import Depends, Path, Query, Request, Response

from whale.api.schemas.common import Page
from whale.api.state import Service
from whale.store.listings import Listing, Window


async def _service(request: Request) -> Service:
    return request.app.state.service


async def _window(
    limit: Annotated[int, Query(ge=1, le=1000)] = 50, offset: Annotated[int, Query(ge=0, le=2**31 - 1)] = 0
) -> Window:
    return Window(limit, offset)


_NO_NUL = r"^[^\x00]*$"  # PostgreSQL's text cannot hold it

TheService = Annotated[Service, Depends(_service)]
Paging = Annotated[Window, Depends(_window)]
Id = Annotated[str, Path(max_length=200, pattern=_NO_NUL)]
Search = Annotated[str, Query(max_length=200, pattern=_NO_NUL, description="Words that must all be present.")]
After = Annotated[int, Query(ge=0, le=2**31 - 1, description="The `next` of the last answer.")]


def paged(kind: type[Page[Any]], listing: Listing, window: Window) -> Response:
    """Written here, since FastAPI would queue for a second thread to do it."""
    return raw_json(kind(**listing._asdict(), **window._asdict()).model_dump_json())


def raw_json(text: str, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(text, status, headers, "application/json")


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}
