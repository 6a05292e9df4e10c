"""Ask for a profile, a plan or an estimate, and poll for one that takes long."""

from __future__ import annotations

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from whale.api import tasks
from whale.api.errors import blaming, documented, found
from whale.api.routes.parameters import Id, TheService, raw_json
from whale.api.schemas.common import Pending
from whale.api.schemas.listings import ProfileSummary
from whale.api.schemas.planning import EstimateRequest, ModelRequest, PlanRequest, ProfileRequest
from whale.api.state import Service
from whale.ir.plan import Plan
from whale.planner.report.comparison import Comparison
from whale.remote import limits
from whale.service.launch.job import Places
from whale.service.launch.recipes import Recipe, recipe_of
from whale.service.plans import compare_plans
from whale.service.requests import STORED_ID
from whale.store import queries, requests

router = APIRouter(prefix="/v1")

Ids = Annotated[list[Annotated[str, Field(pattern=f"^{STORED_ID.pattern}$")]], Query(min_length=2, max_length=8)]
Wait = Annotated[float, Query(ge=0, le=limits.SEARCH_S, description="Seconds to wait before answering 202.")]
Place = Annotated[str | None, Query(max_length=1000)]
_LATER: dict[int | str, dict[str, Any]] = {
    202: {"model": Pending, "description": "Not yet done. Poll the Location."},
    **documented(500, 504),
}
_CREATES: dict[str, Any] = {"status_code": 201, "responses": _LATER | documented(400, 413, 429)}


@router.post("/plans", tags=["plans"], response_model=Plan, **_CREATES)
async def create_plan(body: PlanRequest, service: TheService, wait: Wait = 30) -> Response:
    """Find the fastest or the cheapest plan that fits. When none does, the answer is 422 with the code `no_fit`."""
    return await _answer(body, service, wait)


@router.post("/estimates", tags=["plans"], response_model=Plan, **_CREATES)
async def create_estimate(body: EstimateRequest, service: TheService, wait: Wait = 30) -> Response:
    """Price a strategy or a plan. The result is stored as a plan, even if it does not fit."""
    return await _answer(body, service, wait)


@router.post("/profiles", tags=["profiles"], response_model=ProfileSummary, **_CREATES)
async def create_profile(body: ProfileRequest, service: TheService, wait: Wait = 30) -> Response:
    """Profile a preset or a config, or store a profile that was made elsewhere."""
    return await _answer(body, service, wait)


@router.get("/comparisons", tags=["plans"], responses=documented(404))
def get_comparison(plan: Ids) -> Comparison:
    """Rank stored plans, and say why each loses to the best. Repeat `plan` for each id."""
    return compare_plans([found(queries.load_plan(id), "plan", id) for id in plan])


@router.get("/plans/{id}/recipe", tags=["plans"], responses=documented(404))
def get_recipe(
    id: Id,
    model: Place = None,
    data: Place = None,
    tokenizer: Place = None,
    checkpoint_dir: Place = None,
    name: Place = None,
) -> Recipe:
    """The command that starts the plan on its stack. What the stack cannot express is refused with 422."""
    plan = found(queries.load_plan(id), "plan", id)
    with blaming(None):
        places = Places(model=model, data=data, tokenizer=tokenizer, checkpoint_dir=checkpoint_dir, name=name)
        return recipe_of(plan, places)


@router.get("/requests/{id}", tags=["plans"], response_model=Plan | ProfileSummary, responses=_LATER | documented(404))
def get_request(id: Id) -> Response:
    """202 until the request is done, and then its result or its error."""
    return _response(id, found(requests.find(id), "request", id), 200)


async def _answer(body: ModelRequest, service: Service, wait_s: float) -> Response:
    # Not on the routes' threads, where a few large uploads would hold up the reads.
    ticket = await asyncio.to_thread(lambda: service.pool.submit(tasks.admit(body, service.machine.cluster).to_json()))
    if ticket.state.answer is None:
        await asyncio.wait([asyncio.wrap_future(ticket.settled)], timeout=wait_s)
    return _response(ticket.id, ticket.state, 201)


def _response(request_id: str, state: requests.State, success: int) -> Response:
    location = f"/v1/requests/{request_id}"
    if state.answer is None or state.http_status is None:
        pending = Pending.model_validate({"id": request_id, "location": location, **state._asdict()})
        return raw_json(pending.model_dump_json(), 202, {"Location": location, "Retry-After": "1"})
    return raw_json(state.answer, success if state.status == "answered" else state.http_status)
