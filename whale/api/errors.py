"""The one shape of every error."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from whale.api.form import in_form_words
from whale.api.schemas.common import Error, Problem
from whale.api.schemas.planning import EstimateRequest, PlanRequest
from whale.errors import InputError, NoFitError
from whale.planner.report.tradeoffs import OutOfReachError
from whale.store.database import StoreError

T = TypeVar("T")

_CODES = {
    400: "invalid",
    413: "too_large",
    422: "invalid",
    429: "busy",
    500: "internal",
    503: "unavailable",
    504: "timeout",
}
_FLAGS = "|".join(name.replace("_", "-") for name in PlanRequest.model_fields | EstimateRequest.model_fields)
_FLAG = re.compile(rf"--({_FLAGS})\b")
# A flag that starts a message is its subject. Later on, most are named only as ways out.
_AT_FAULT = re.compile(rf"^--(?:{_FLAGS})\b|--(?:batch-size|seq-len|precision|attention|lora)\b")


class ApiError(HTTPException):
    def __init__(
        self,
        status: int,
        message: str,
        field: str | None = None,
        headers: Mapping[str, str] | None = None,
        **details: Any,
    ) -> None:
        """The message may name flags, which are fields here."""
        super().__init__(status, message, headers)
        code = _CODES.get(status) or HTTPStatus(status).name.lower()
        # A message may quote the request, whose text need not be valid Unicode.
        said, field = _printable(message), field and _printable(field)
        message = _FLAG.sub(lambda flag: _as_field(flag[0]), said)
        if (form_message := in_form_words(said)) != message:
            details["form_message"] = form_message
        self.problem = Problem(**{"code": code, "message": message, "field": field, **details})

    def to_json(self) -> str:
        return Error(error=self.problem).model_dump_json(exclude_unset=True)

    def response(self) -> Response:
        return Response(self.to_json(), self.status_code, self.headers, "application/json")


def _as_field(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _printable(text: str) -> str:
    text = text.encode(errors="replace").decode()
    return text if len(text) <= 2000 else f"{text[:1500]} ... {text[-400:]}"


def over_limit(field: str, amount: float, limit: float, unit: str) -> None:
    if amount > limit:
        message = f"{field} asks for {amount:,.0f} {unit}, and the service's limit is {limit:,.0f}. Ask for less."
        raise ApiError(422, message, field, code="limit")


def found(value: T | None, what: str, identity: str) -> T:
    if value is None:
        raise ApiError(404, f"There is no {what} with the id {identity}. Check the id.", "id")
    return value


@contextmanager
def blaming(field: str | None) -> Iterator[None]:
    """Turn the library's errors into ours. `field` is at fault, unless the error names another."""
    try:
        yield
    except StoreError:
        raise
    except NoFitError as error:
        field = error.limit if isinstance(error, OutOfReachError) else "cluster"
        raise ApiError(422, str(error), field, code="no_fit", shortfall_bytes=error.shortfall_bytes) from None
    except InputError as error:
        flag = _AT_FAULT.search(str(error))
        raise ApiError(422, str(error), _as_field(flag[0]) if flag else field) from None


def invalid(errors: Sequence[Any], skip: int = 0) -> ApiError:
    """Report the first of pydantic's errors. `skip` leading parts of its location are not part of the field."""
    first = errors[0]
    if first["type"] == "json_invalid":
        return ApiError(422, f"The request is not valid JSON: {first['ctx']['error']}.")
    field = next(map(str, first["loc"][skip:]), None)
    if field is None and skip:
        return ApiError(422, "The body must be a JSON object, sent with Content-Type: application/json.")
    return ApiError(422, f"{field or 'request'}: {first['msg'].removeprefix('Value error, ')}.", field or "request")


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": Error} for status in statuses}


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestValidationError):
        return invalid(error.errors(), skip=1)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, f"{error.detail.rstrip('.')}. /docs lists the routes.", None, error.headers)
    if isinstance(error, StoreError):
        return ApiError(503, str(error), None, {"Retry-After": "5"})
    return ApiError(500, "The service failed. Its log has the traceback.")


def install(app: FastAPI) -> None:
    async def respond(_request: Request, error: Exception) -> Response:
        return _as_api_error(error).response()

    for kind in (HTTPException, RequestValidationError, StoreError, Exception):
        app.add_exception_handler(kind, respond)
