"""What the dashboard's form offers, and its words for it. The fields come from the routes' schemas and from `KEYS`."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

from whale.api.schemas.planning import EstimateRequest, ModelRequest, PlanRequest
from whale.costmodel.runtimes import RUNTIMES
from whale.inputs.aims import AMOUNT_OPTIONS
from whale.inputs.precision import SPELLINGS
from whale.ir.strategy import KEYS, as_text

_BODIES: dict[str, type[ModelRequest]] = {"plans": PlanRequest, "estimates": EstimateRequest}
# The request's fields, then those of a cluster's import and of a launch command.
_NAMES = [*PlanRequest.model_fields, "device", "nodes", "network", "data", "tokenizer", "checkpoint_dir"]


class _Words(NamedTuple):
    label: str
    hint: str = ""
    blank: str = ""  # what leaving it out means


# In the form's order. Any other field follows, with its label from its name and its hint from its schema.
_WORDS = {
    "batch_size": _Words("Global batch size", "Samples in one step"),
    "seq_len": _Words("Sequence length", blank="The model's own"),
    "precision": _Words("Precision", blank="The usual one"),
    "lora": _Words("LoRA rank", "Train only adapters", "None"),
    "attention": _Words("Attention", blank="The usual one"),
    "runtime": _Words("Runtime", "The stack that will train it", "Whale's own"),
    "local_batch_norm": _Words("Local BatchNorm", "Use the statistics of one micro-batch. This changes the maths."),
    "steps": _Words("Steps of training", "For the total time and cost"),
    "tokens": _Words("Tokens of training", "In place of steps, as in 1T"),
    "mtbf": _Words("Time between failures", "Of one device, as in 50000h", "No failures"),
    "checkpoint_time": _Words("Checkpoint time", "How long one holds training up"),
    "restart_time": _Words("Restart time", "To go on after a failure"),
    "minimize": _Words("Minimize"),
    "budget": _Words("Budget", "In the cluster's currency", "None"),
    "deadline": _Words("Deadline", "As in 90min, 36h or 3days", "None"),
    "memory_margin": _Words("Memory margin", "To leave free, as in 10%", "The usual one"),
    "time_limit": _Words("Time limit", "For the search, in seconds", "The service's own"),
    "frontier": _Words("Frontier", "Also plan for fewer devices, to show time against cost."),
    "nodes": _Words("Number of nodes"),
    "network": _Words("Network of a node"),
    "price_per_hour": _Words("Price of a node's hour"),
    "checkpoint_dir": _Words("Checkpoint folder"),
}
# The ways out that the library offers, where the dashboard has its own.
_WAYS_OUT = {
    r"(?i:let) `whale plan` (search|set)": r"Let “Find the best plan” \1",
    r"search with (`whale plan`|/v1/plans)": "choose “Find the best plan”",
    r"Give strategy or plan": "Fill in “Strategy”",
    r"Make a cluster file with `whale cluster import`": "Paste it under “Import a cluster”",
    r"The service reads no files\. Send": "The service reads no files. Paste",
    r", or --data": "",
    r"\bno --strategy": "an empty “Strategy”",
    r"\b(?:Pass|Give) (?=--|\w+_\w+\.)": "Fill in ",
    r"\bpass (?=--)": "fill in ",
    r"Leave (--[a-z-]+) out": r"Leave \1 empty",
}
# As a flag, as a name that is no English word, or as the subject of a message.
_FIELD = re.compile(
    rf"--(price-per-hour|{'|'.join(name.replace('_', '-') for name in _NAMES)})(?![\w-])"
    rf"|(?<![\w=])({'|'.join(name for name in _NAMES if '_' in name)})(?![\w=])"
    rf"|^({'|'.join(_NAMES)})(?=:| asks for)"
)


def describe_form() -> dict[str, Any]:
    fields: dict[str, dict[str, Any]] = {}
    for route, body in _BODIES.items():
        for name, schema in body.model_json_schema()["properties"].items():
            fields.setdefault(name, _field(name, schema))["routes"].append(route)
    keys = [
        {"name": name, "meaning": key.meaning, "choices": [as_text(choice) for choice in key.choices]}
        for name, key in KEYS.items()
    ]
    ordered = [fields[name] | {"section": _section(fields[name])} for name in _WORDS | fields if name in fields]
    return {"fields": ordered, "runtimes": list(RUNTIMES), "strategy_keys": keys}


def in_form_words(text: str) -> str:
    """A message with the form's labels in place of flags, routes and fields."""
    for way_out, ours in _WAYS_OUT.items():
        text = re.sub(way_out, ours, text)
    return _FIELD.sub(lambda found: f"“{_words(found[found.lastindex or 0].replace('-', '_')).label}”", text)


def _section(field: dict[str, Any]) -> str:
    if field["name"] in AMOUNT_OPTIONS:
        return "training"
    return "settings" if "estimates" in field["routes"] else "aim"


def _words(name: str, description: str = "") -> _Words:
    return _WORDS.get(name) or _Words(name.replace("_", " ").capitalize(), description)


def _field(name: str, schema: dict[str, Any]) -> dict[str, Any]:
    """Of several types that a field takes, the form offers text, or else the first."""
    kinds = schema.get("anyOf", [schema])
    kind = next((kind for kind in kinds if kind.get("type") == "string"), kinds[0])
    return {
        "name": name,
        **_words(name, schema.get("description", ""))._asdict(),
        "type": kind.get("type"),
        "choices": [choice for choice in kind["enum"] if choice not in SPELLINGS] if "enum" in kind else None,
        "minimum": kind.get("minimum", kind.get("exclusiveMinimum")),
        "default": schema.get("default"),
        "routes": [],
    }
