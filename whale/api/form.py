"""What the dashboard's form offers. It is read from the routes' schemas and from `KEYS`, so the form lists neither."""

from __future__ import annotations

from typing import Any

from whale.api.schemas.planning import EstimateRequest, ModelRequest, PlanRequest
from whale.costmodel.runtimes import RUNTIMES
from whale.ir.strategy import KEYS, as_text

_BODIES: dict[str, type[ModelRequest]] = {"plans": PlanRequest, "estimates": EstimateRequest}


def describe_form() -> dict[str, Any]:
    fields: dict[str, dict[str, Any]] = {}
    for route, body in _BODIES.items():
        for name, schema in body.model_json_schema()["properties"].items():
            fields.setdefault(name, _field(name, schema))["routes"].append(route)
    keys = [
        {"name": name, "meaning": key.meaning, "choices": [as_text(choice) for choice in key.choices]}
        for name, key in KEYS.items()
    ]
    return {"fields": list(fields.values()), "runtimes": list(RUNTIMES), "strategy_keys": keys}


def _field(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Of several types that a field takes, the form offers the first."""
    kind = schema.get("anyOf", [schema])[0]
    return {
        "name": name,
        "label": name.replace("_", " ").capitalize(),
        "description": schema.get("description"),
        "type": kind.get("type"),
        "choices": kind.get("enum"),
        "minimum": kind.get("minimum", kind.get("exclusiveMinimum")),
        "default": schema.get("default"),
        "routes": [],
    }
