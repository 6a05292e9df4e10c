"""Name stored plans and profiles."""

from __future__ import annotations

from typing import Any

from fastapi import APIRouter

from whale.api.errors import documented, found
from whale.api.routes.parameters import Id
from whale.api.schemas.listings import Label, PlanSummary, ProfileSummary
from whale.store import labels, listings

router = APIRouter(prefix="/v1", responses=documented(400, 404, 413))


@router.patch("/plans/{id}", tags=["plans"], response_model=PlanSummary)
def label_plan(id: Id, body: Label) -> Any:
    """Lists show the label and search it. The plan and its id stay as they are."""
    labels.label_plan(id, _one_line(body))
    return found(listings.plan(id), "plan", id)


@router.patch("/profiles/{id}", tags=["profiles"], response_model=ProfileSummary)
def label_profile(id: Id, body: Label) -> Any:
    """Its plans are listed under the label too."""
    labels.label_profile(id, _one_line(body))
    return found(listings.profile(id), "profile", id)


def _one_line(body: Label) -> str | None:
    return " ".join((body.label or "").split()) or None
