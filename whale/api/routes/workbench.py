"""What helps to choose a plan and to ask for the next one."""

from __future__ import annotations

import asyncio
from dataclasses import asdict, replace
from decimal import Decimal
from typing import Any

from fastapi import APIRouter

from whale.api.cluster_text import cluster_text
from whale.api.errors import blaming, documented, found
from whale.api.form import in_form_words
from whale.api.routes.parameters import Id
from whale.api.routes.planning import Place
from whale.api.schemas.common import Body
from whale.api.schemas.planning import EstimateRequest, PlanRequest
from whale.api.schemas.workbench import ImportedCluster, ImportRequest, Launch, Overview, PastRequest
from whale.api.trace import left_out
from whale.costmodel.runtimes import RUNTIMES
from whale.errors import InputError
from whale.inputs.units import parse_rate
from whale.ir import records
from whale.ir.plan import Aim, Plan
from whale.planner.report.options import options_of
from whale.planner.report.reasons import lack_of_memory
from whale.service.launch.job import Places
from whale.service.launch.recipes import recipe_of
from whale.service.machine.cluster_import import import_cluster
from whale.store import queries
from whale.store.database import StoreError

router = APIRouter(prefix="/v1", responses=documented(404))

_OPS_NAMED = 5
_SCALES = ((10**12, "T"), (10**9, "B"), (10**6, "M"))
_TIME_UNITS = ((86_400, "days"), (3600, "h"), (60, "min"))


@router.get("/plans/{id}/overview", tags=["plans"])
def get_overview(id: Id) -> Overview:
    """The total time and cost of the plan and its alternatives, with the limits that each misses."""
    plan = found(queries.load_plan(id), "plan", id)
    notes = list(map(in_form_words, plan.notes))
    if ops := plan.whole_ops:
        more = f" and {len(ops) - _OPS_NAMED} more" if len(ops) > _OPS_NAMED else ""
        notes.append(f"These ops have no rule and stay whole: {', '.join(ops[:_OPS_NAMED])}{more}.")
    return Overview(
        options=options_of(plan),
        lack_of_memory=None if plan.estimate.fits else lack_of_memory(plan),
        left_out=left_out(plan),
        notes=notes,
        assumptions=list(map(in_form_words, plan.assumptions)),
    )


@router.get("/plans/{id}/launch", include_in_schema=False)
def get_launch(
    id: Id, model: Place = None, data: Place = None, tokenizer: Place = None, checkpoint_dir: Place = None
) -> Launch:
    """As the recipe's route, but to a plan's page a plan without a recipe is no error."""
    plan = found(queries.load_plan(id), "plan", id)
    try:
        recipe = recipe_of(plan, Places(model=model, data=data, tokenizer=tokenizer, checkpoint_dir=checkpoint_dir))
    except StoreError:
        raise
    except InputError as error:
        return Launch(refusal=in_form_words(str(error)))
    return Launch(recipe=replace(recipe, notes=tuple(map(in_form_words, recipe.notes))))


@router.get("/plans/{id}/request", tags=["plans"])
def get_past_request(id: Id) -> PastRequest:
    """The request that leads to the plan, wherever the plan was made."""
    plan = found(queries.load_plan(id), "plan", id)
    runtime = plan.cluster.runtime
    body = {
        **_model_fields(plan),
        "cluster": records.to_json(replace(plan.cluster, runtime=None)),
        "runtime": plan.runtime if runtime is None or plan.runtime in RUNTIMES else asdict(runtime),
        **{name: getattr(plan, name) for name in ("batch_size", "attention", "local_batch_norm")},
    }
    aim, text = plan.search.aim or Aim(), cluster_text(plan.cluster)
    if plan.search.gap is None:
        body |= {"strategy": plan.strategy, **_aim_fields(aim, EstimateRequest)}
        return PastRequest(route="estimates", body=body, cluster_text=text)
    body |= {"strategy": plan.search.pins or None, **_aim_fields(aim, PlanRequest)}
    return PastRequest(route="plans", body=body, cluster_text=text)


def _aim_fields(aim: Aim, body: type[Body]) -> dict[str, Any]:
    """Those that the body takes, as a person would write them."""
    fields = {name.removesuffix("_s"): _with_unit(v) if name.endswith("_s") else v for name, v in asdict(aim).items()}
    if aim.tokens:
        size, letter = next(((size, letter) for size, letter in _SCALES if aim.tokens % size == 0), (1, ""))
        fields |= {"steps": None, "tokens": f"{aim.tokens // size}{letter}"}
    return {name: value for name, value in fields.items() if name in body.model_fields}


def _with_unit(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    size, unit = next(((size, unit) for size, unit in _TIME_UNITS if seconds % size == 0), (1, "s"))
    return f"{Decimal(repr(seconds / size)).normalize():f}{unit}"


def _model_fields(plan: Plan) -> dict[str, Any]:
    """Where it can, this names what the profile was traced from, so that it can be traced with other settings."""
    config = queries.profile_config(plan.model.profile)
    if config is None:
        return {"model": plan.model.profile}
    return {"model": config, "seq_len": plan.seq_len, "precision": plan.precision, "lora": plan.lora}


@router.post("/clusters/import", tags=["clusters"], responses=documented(400, 413))
async def create_cluster_file(body: ImportRequest) -> ImportedCluster:
    """What `whale cluster import` makes of the text. Nothing is stored."""
    return await asyncio.to_thread(_imported, body)


def _imported(body: ImportRequest) -> ImportedCluster:
    with blaming("network"):
        if body.network is not None:
            parse_rate(body.network, "--network")
    with blaming("text"):
        imported = import_cluster({"pasted text": body.text}, **body.model_dump(exclude={"text"}))
    remarks = map(in_form_words, imported.to_dict()["remarks"])
    return ImportedCluster(
        text=in_form_words(imported.to_yaml()), read=list(imported.understood), remarks=list(remarks)
    )
