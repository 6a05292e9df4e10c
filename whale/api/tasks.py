"""A planning request as the service queues it, and the work that answers it."""

from __future__ import annotations

import hashlib
import json
import re
from dataclasses import dataclass, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from whale.api import inputs
from whale.api.errors import ApiError, blaming, over_limit
from whale.api.schemas import planning as planning_schemas
from whale.api.schemas.listings import ProfileSummary
from whale.api.schemas.planning import EstimateRequest
from whale.errors import InputError
from whale.inputs.aims import AMOUNT_OPTIONS, read_amount, read_margin
from whale.inputs.strategy import read_strategy
from whale.ir import records
from whale.ir.cluster import Cluster
from whale.ir.plan import Aim, Plan
from whale.ir.profile import Profile
from whale.planner.report import figures, tradeoffs
from whale.remote import limits
from whale.service import plans
from whale.service.profiles import profile_of
from whale.service.requests import STORED_ID, PlanRequest, is_profile_content
from whale.store import listings, measurements, queries

Fields = dict[str, Any]  # of a request, by name


@dataclass(frozen=True)
class Task:
    kind: Literal["profile", "plan", "estimate"]
    request: PlanRequest  # resolved. For a profile, it has only a ModelRequest's fields

    def to_json(self) -> str:
        """Equal tasks give equal text. A new measurement changes the answer, so the latest one's time is in it."""
        document = {"kind": self.kind, "measured_at": measurements.latest(), **self.request.to_dict()}
        return json.dumps(document, sort_keys=True)

    @classmethod
    def from_json(cls, text: str) -> Task:
        document = json.loads(text)
        kind, _ = document.pop("kind"), document.pop("measured_at")
        request = PlanRequest.from_dict(document)
        if request.plan:  # 0.1.0 queued one with an empty strategy, and before it had inherited the plan's precision
            request = replace(request, strategy=None, runtime=request.devices.runtime).resolved()
        return cls(kind, request)

    @property
    def upload(self) -> str | None:
        """The field that holds a document which we did not make, if one does."""
        if self.request.plan:
            return "plan"
        return "model" if is_profile_content(self.request.model) else None


def identify(task_json: str) -> str:
    """Equal requests share an id, until an upgrade could change their answer."""
    return records.digest([task_json, code_version()])


@cache
def code_version() -> str:
    package = Path(__file__).parents[1]
    files = sorted(path for path in package.rglob("*") if path.suffix in (".py", ".json"))
    versions = repr([metadata.version(name) for name in ("tensorflow", "keras", "keras-hub", "ortools")])
    return hashlib.sha256(b"".join([versions.encode(), *map(Path.read_bytes, files)])).hexdigest()


def admit(body: planning_schemas.ModelRequest, local: Cluster) -> Task:
    """Refuse at once whatever can be refused without a worker. `local` is the service's machine."""
    over_limit("batch_size", body.batch_size or 0, limits.BATCH_SIZE, "samples")
    fields: Fields = dict(body) | {"model": inputs.model_of(body.model, body.seq_len)}
    if not isinstance(body, planning_schemas.PlanRequest | EstimateRequest):
        return Task("profile", PlanRequest(**fields))
    # The library could take the text of these fields for a path, so they are read here. The others go on as they are.
    plan = inputs.plan_of(fields.get("plan"), body.strategy)
    with blaming("strategy"):
        strategy = None if body.strategy is None else read_strategy(body.strategy)
    cluster, runtime = inputs.cluster_of(body.cluster, plan, local), inputs.runtime_of(body.runtime)
    fields |= {"plan": plan, "strategy": strategy, "cluster": cluster, "runtime": runtime}
    if body.batch_size is None and plan is None and not inputs.is_profile(fields["model"]):  # which may have its own
        raise ApiError(422, "A plan needs the global batch size. Give batch_size.", "batch_size")
    try:
        read_amount(*(fields[name] for name in AMOUNT_OPTIONS))
    except InputError as error:
        flags = re.findall(r"--([a-z-]+)", str(error))
        raise ApiError(422, str(error), flags[0].replace("-", "_")) from None
    if isinstance(body, planning_schemas.PlanRequest):
        return Task("plan", _search_request(body, fields))
    return Task("estimate", _estimate_request(plan, fields))


def _search_request(body: planning_schemas.PlanRequest, fields: Fields) -> PlanRequest:
    over_limit("time_limit", body.time_limit or 0, limits.SEARCH_S, "seconds")
    fields["time_limit"] = body.time_limit or limits.SEARCH_S
    with blaming("memory_margin"):
        read_margin(0 if body.memory_margin is None else body.memory_margin)
    with blaming("deadline" if body.steps or body.tokens else "steps"):
        request = PlanRequest.for_search(**fields).resolved()
    with blaming("budget"):
        tradeoffs.check(request.aim or Aim(), request.devices)
    return request


def _estimate_request(plan: Plan | None, fields: Fields) -> PlanRequest:
    over_limit("plan", plan.batch_size if plan else 0, limits.BATCH_SIZE, "samples")
    with blaming("plan"):
        request = PlanRequest.for_estimate(**fields).resolved()
    if request.choice is None:
        message = "There is nothing to estimate. Give strategy or plan, or search with /v1/plans."
        raise ApiError(422, message, "strategy")
    return request


def perform(task: Task) -> str:
    """Profile and search, and return the answer's JSON. This may start TensorFlow, so only a worker calls it."""
    request = task.request
    with blaming("model"):
        if is_profile_content(request.model):
            request = replace(request, model=_adopted(request.model))
        profiled = profile_of(request)
    over_limit("model", len(profiled.profile.graph.ops), limits.OPS, "ops")
    if task.kind == "profile":
        return ProfileSummary.model_validate(listings.profile(profiled.profile.id)).model_dump_json()
    with blaming("tokens"):
        figures.in_steps(request.aim or Aim(), profiled.profile, 1)
    with blaming("plan" if request.plan else "strategy"):
        plan = plans.stored(plans.search(request, profiled) if task.kind == "plan" else plans.price(request, profiled))
    # As `GET /v1/plans/{id}` has it: an equal plan may have been stored first, with its own search's duration.
    return queries.plan_json(plan.id) or json.dumps(plan.to_dict(), separators=(",", ":"))


def _adopted(content: dict[str, Any]) -> Profile:
    """Store an uploaded profile. It keeps its id, unless that is malformed or belongs to a different profile."""
    profile = Profile.from_dict(content)
    if not STORED_ID.fullmatch(profile.id) or queries.load_profile(profile.id) not in (None, profile):
        profile = replace(profile, id=records.digest(content))
    queries.save_profile(profile)
    return profile
