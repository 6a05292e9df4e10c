"""Read stored plans and profiles, and the catalogue."""

from __future__ import annotations

import asyncio
import json
from typing import Any, Literal

from fastapi import APIRouter, Response

from whale.api.errors import documented, found
from whale.api.routes.parameters import Id, Paging, Search, TheService, attachment, paged, raw_json
from whale.api.schemas.common import Page, Trace
from whale.api.schemas.listings import (
    CatalogueEntry,
    Clusters,
    LayerRow,
    LocalDevices,
    OpRow,
    PlanSummary,
    ProfileSummary,
)
from whale.api.trace import chrome_trace
from whale.inputs.catalogue import CATALOGUE
from whale.inputs.configs import PRESETS
from whale.ir.plan import Plan
from whale.service.machine.calibration import machine
from whale.store import listings, queries

router = APIRouter(prefix="/v1", responses=documented(404))

Sort = Literal["flops", "backward_flops", "bytes", "parameters", "position"]


@router.get("/plans", tags=["plans"], response_model=Page[PlanSummary])
def list_plans(window: Paging, q: Search = "") -> Response:
    """Newest first. `q` searches the id, labels, model, cluster, strategy, precision, runtime and attention."""
    return paged(Page[PlanSummary], listings.plans(q, window), window)


@router.get("/plans/{id}", tags=["plans"], response_model=Plan)
def get_plan(id: Id) -> Response:
    return raw_json(found(queries.plan_json(id), "plan", id))


@router.get("/plans/{id}/summary", tags=["plans"], response_model=PlanSummary)
def get_plan_summary(id: Id) -> Any:
    """The plan's row in the list, which has its label."""
    return found(listings.plan(id), "plan", id)


@router.get("/plans/{id}/trace", tags=["plans"], response_model=Trace)
def get_trace(id: Id) -> Response:
    """The simulated step as a Chrome trace, for Perfetto."""
    plan = found(queries.load_plan(id), "plan", id)
    return raw_json(json.dumps(chrome_trace(plan)), headers=attachment(f"plan-{plan.id}.trace.json"))


@router.get("/profiles", tags=["profiles"], response_model=Page[ProfileSummary])
def list_profiles(window: Paging, q: Search = "") -> Response:
    return paged(Page[ProfileSummary], listings.profiles(q, window), window)


@router.get("/profiles/{id}", tags=["profiles"], response_model=ProfileSummary)
def get_profile(id: Id) -> Any:
    return found(listings.profile(id), "profile", id)


@router.get("/profiles/{id}/document", tags=["profiles"], response_model=dict[str, Any])
async def get_profile_document(id: Id) -> Response:
    """The whole profile, as `whale profile -o` writes it."""
    text = await asyncio.to_thread(lambda: json.dumps(found(queries.profile_document(id), "profile", id)))
    return raw_json(text, headers=attachment(f"profile-{id}.json"))


@router.get("/profiles/{id}/ops", tags=["profiles"], response_model=Page[OpRow])
def list_ops(id: Id, window: Paging, sort: Sort = "flops") -> Response:
    """Largest first, or in the graph's order for `position`."""
    found(listings.profile(id), "profile", id)
    return paged(Page[OpRow], listings.ops(id, sort, window), window)


@router.get("/profiles/{id}/layers", tags=["profiles"], response_model=Page[LayerRow])
def list_layers(id: Id, window: Paging, sort: Sort = "flops") -> Response:
    """The ops' totals for each layer, as `whale profile` prints them."""
    found(listings.profile(id), "profile", id)
    return paged(Page[LayerRow], listings.layers(id, sort, window), window)


@router.get("/clusters", tags=["clusters"])
async def get_clusters(service: TheService) -> Clusters:
    """The devices that a cluster can name, the presets, and what jobs can run on."""
    devices = [
        CatalogueEntry(
            device=entry.device,
            devices_per_node=entry.devices_per_node,
            link=entry.link_name,
            link_bytes_per_s=entry.link.bytes_per_s,
            network_bytes_per_s=entry.network.bytes_per_s,
            sources=entry.sources,
        )
        for entry in CATALOGUE.values()
    ]
    local = LocalDevices(gpus=service.machine.gpu_names, cpu_devices=service.machine.cpu_devices)
    return Clusters(devices=devices, presets=list(PRESETS), local=local, machine=machine())
