"""Store and fetch profiles and plans. An id is a digest of the content, so each is stored once."""

from __future__ import annotations

import json
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from whale.ir.garbage import without_collection
from whale.ir.plan import Plan
from whale.ir.profile import Profile
from whale.store import labels, tables
from whale.store.database import transaction, upsert


def save_profile(profile: Profile, config: str | dict[str, Any] | None = None) -> None:
    """`config` is what a request gives as its model to trace it again, where that is data and not code."""
    document = profile.to_dict()
    rows = [
        {"profile_id": profile.id, "position": position, "document": op, **row}
        | {name: float(row[name]) for name in ("flops", "backward_flops", "bytes")}
        for position, (op, row) in enumerate(zip(document["graph"].pop("ops"), profile.op_rows(), strict=True))
    ]
    copied = ("id", "name", "parameters", "trainable_parameters", "seq_len", "precision")
    header = {name: getattr(profile, name) for name in copied}
    header |= {"fixed_batch_size": profile.graph.batch_size if profile.fixed_batch else None, "config": config}
    header |= {"flops_per_sample": float(document["flops_per_sample"]), "ops": len(rows), "document": document}
    with suppress(sa.exc.IntegrityError), transaction() as connection:
        connection.execute(tables.profiles.insert(), {**header, "created_at": datetime.now(UTC)})
        connection.execute(tables.ops.insert(), rows)


def profile_document(profile_id: str) -> dict[str, Any] | None:
    with transaction() as connection:
        document = connection.scalar(sa.select(tables.profiles.c.document).where(tables.profiles.c.id == profile_id))
        if document is None:
            return None
        ops = sa.select(tables.ops.c.document).where(tables.ops.c.profile_id == profile_id)
        document["graph"]["ops"] = connection.scalars(ops.order_by(tables.ops.c.position)).all()
    return document


def profile_config(profile_id: str) -> str | dict[str, Any] | None:
    with transaction() as connection:
        return connection.scalar(sa.select(tables.profiles.c.config).where(tables.profiles.c.id == profile_id))


@without_collection()
def load_profile(profile_id: str) -> Profile | None:
    document = profile_document(profile_id)
    return None if document is None else Profile.from_dict(document, f"The stored profile {profile_id}")


def save_plan(plan: Plan) -> None:
    """A stored plan never changes: an id that is already there keeps its first document."""
    content = plan.to_dict()
    copied = ("id", "strategy", "batch_size", "seq_len", "devices_used", "precision", "runtime", "attention", "lora")
    row = {
        **{name: content.get(name) for name in copied},
        "model": plan.model.name,
        "profile": plan.model.profile,
        "cluster": plan.cluster.name,
        "aim": content["search"]["aim"],
        "step_time_s": plan.estimate.step_time_s,
        "peak_memory_bytes": min(plan.estimate.peak_memory_bytes, 2**63 - 1),
        "fits": plan.estimate.fits,
        "candidates": plan.search.candidates,
    }
    document = json.dumps(content, separators=(",", ":"))
    with transaction() as connection:
        row["words"] = labels.words_of(connection, row)
        summary = upsert(connection, tables.plans).values(created_at=datetime.now(UTC), **row)
        if connection.scalar(summary.on_conflict_do_nothing().returning(tables.plans.c.id)):
            connection.execute(tables.plan_documents.insert(), {"id": plan.id, "document": document})


def plan_json(plan_id: str) -> str | None:
    documents = tables.plan_documents.c
    with transaction() as connection:
        return connection.scalar(sa.select(documents.document).where(documents.id == plan_id))


def load_plan(plan_id: str) -> Plan | None:
    text = plan_json(plan_id)
    return None if text is None else Plan.from_dict(json.loads(text), f"The stored plan {plan_id}")
