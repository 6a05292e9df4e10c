"""Admit only data. The library reads a path or imports code when it is given text, so no text gets there unchecked."""

from __future__ import annotations

import difflib
import re
from typing import Any

from whale.api.errors import ApiError, blaming, over_limit
from whale.costmodel import runtimes
from whale.inputs.clusters import from_shorthand, load_cluster
from whale.inputs.configs import PRESETS, read_architecture
from whale.inputs.files import parse_json
from whale.inputs.hub import HubModel, is_on_hub
from whale.inputs.local_cluster import local_cpu_cluster
from whale.inputs.yaml_text import parse_yaml
from whale.ir import records
from whale.ir.checks import check_cluster
from whale.ir.cluster import Cluster
from whale.ir.plan import Plan
from whale.ir.runtime import Runtime
from whale.remote import limits
from whale.service.requests import STORED_ID, is_profile_content
from whale.store import listings, queries

Given = str | dict[str, Any]

_CLUSTER_TEXT_CHARACTERS = 2**18


def is_profile(model: Given) -> bool:
    """Of what `model_of` has returned."""
    return STORED_ID.fullmatch(model) is not None if isinstance(model, str) else is_profile_content(model)


def model_of(given: Given, seq_len: int | None) -> Given:
    """Return a preset's name, a stored profile's id, or content."""
    if isinstance(given, dict) and "graph" in given:
        ops = given["graph"].get("ops") if isinstance(given["graph"], dict) else None
        over_limit("model", len(ops) if isinstance(ops, list) else 0, limits.OPS, "ops")
        return given
    if isinstance(given, str) and is_on_hub(given):
        with blaming("model"):
            given = _public_config(HubModel.of(given))
    if isinstance(given, str):
        given = given.strip().lower()
        if STORED_ID.fullmatch(given):
            if listings.profile(given) is None:
                raise ApiError(422, f"No stored profile has the id {given}. Send the profile's content.", "model")
            return given
        if given not in PRESETS:
            guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(given[:50], PRESETS, n=1))
            raise ApiError(
                422,
                f"{given[:200]!r} is not a preset or a stored profile's id.{guess} "
                f"The presets are {', '.join(PRESETS)}. "
                "The service reads no files and imports no code: send hf://OWNER/NAME, a config's content, or the "
                "profile that `whale profile -o` writes.",
                "model",
            )
    with blaming("model"):
        read_architecture(given)
    with blaming("seq_len"):
        read_architecture(given, seq_len)
    return given


def _public_config(model: HubModel) -> dict[str, Any]:
    """Only the config's content goes on, so no worker reaches the hub, its cache or this machine's token."""
    content = model.public_config()
    if not isinstance(content, dict) or "graph" in content:
        raise ApiError(422, f"The config.json of {model} is not a model's config. Name another model.", "model")
    return content | {"whale_name": model.name}


def cluster_of(given: Given | None, plan: Plan | None, local: Cluster) -> Cluster:
    """Check the cluster that a request will have. `local` is the service's machine, as it was found at the start."""
    field = "plan" if given is None and plan else "cluster"
    with blaming(field):
        default = plan.cluster if plan else local
        cluster = default if given is None else _cluster(given, local)
        check_cluster(cluster, "The cluster")
    over_limit(field, cluster.size, limits.DEVICES, "devices")
    return cluster


def runtime_of(given: Given | None) -> Runtime | None:
    """Text is only ever a name here, and never a path."""
    if given is None:
        return None
    with blaming("runtime"):
        return runtimes.named_runtime(given) if isinstance(given, str) else runtimes.load_runtime(given)


def _cluster(given: Given, local: Cluster) -> Cluster:
    if isinstance(given, dict):
        return records.from_json(Cluster, given, "The cluster") if "groups" in given else load_cluster(given)
    over_limit("cluster", len(given), _CLUSTER_TEXT_CHARACTERS, "characters")
    text = given.lstrip("\ufeff").strip()  # as load_cluster does, or a path could hide behind the mark and a newline
    if text.lower() == "local":
        return local
    if text.lower().startswith("local:"):
        return local_cpu_cluster(text.partition(":")[2])
    if "\n" in text:  # never taken for a path
        return load_cluster(given)
    if text.startswith(("{", "nodes:")):
        content = (parse_json if re.match(r'\{\s*"', text) else parse_yaml)(given, "The cluster")
        if isinstance(content, dict):
            return load_cluster(content)
    if "/" in text or text.lower().endswith((".yaml", ".yml", ".json")):
        raise ApiError(
            422, "The service reads no files. Send the cluster file's content in place of its path.", "cluster"
        )
    return from_shorthand(text)


def plan_of(given: Given | None, strategy: Given | None) -> Plan | None:
    if given is None:
        return None
    if strategy is not None:
        raise ApiError(422, "A plan already holds a strategy. Give only one of strategy and plan.", "plan")
    with blaming("plan"):
        if isinstance(given, dict):
            return Plan.from_dict(given)
        if STORED_ID.fullmatch(given) and (stored := queries.load_plan(given)):
            return stored
    raise ApiError(422, f"No stored plan has the id {given[:200]!r}. Give a plan's id or its content.", "plan")
