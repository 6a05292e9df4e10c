"""Store and fetch profiles and plans. An id is a digest of the content, so storing one twice changes nothing."""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime

import sqlalchemy as sa

from whale.ir.plan import Plan
from whale.ir.profile import Profile
from whale.store import tables
from whale.store.database import transaction


def save_profile(profile: Profile) -> None:
    document = profile.to_dict()
    rows = [
        {"profile_id": profile.id, "position": position, "document": op, **row}
        | {name: float(row[name]) for name in ("flops", "backward_flops", "bytes")}
        for position, (op, row) in enumerate(zip(document["graph"].pop("ops"), profile.op_rows(), strict=True))
    ]
    header = {"id": profile.id, "name": profile.name, "parameters": profile.parameters, "document": document}
    with suppress(sa.exc.IntegrityError), transaction() as connection:
        connection.execute(tables.profiles.insert(), {**header, "created_at": datetime.now(UTC)})
        connection.execute(tables.ops.insert(), rows)


def load_profile(profile_id: str) -> Profile | None:
    with transaction() as connection:
        document = connection.scalar(sa.select(tables.profiles.c.document).where(tables.profiles.c.id == profile_id))
        if document is None:
            return None
        ops = sa.select(tables.ops.c.document).where(tables.ops.c.profile_id == profile_id)
        document["graph"]["ops"] = connection.scalars(ops.order_by(tables.ops.c.position)).all()
    return Profile.from_dict(document, f"The stored profile {profile_id}")


def save_plan(plan: Plan) -> None:
    row = {
        "id": plan.id,
        "created_at": datetime.now(UTC),
        "model": plan.model.name,
        "cluster": plan.cluster.name,
        "strategy": plan.strategy,
        "step_time_s": plan.estimate.step_time_s,
        "document": plan.to_dict(),
    }
    with suppress(sa.exc.IntegrityError), transaction() as connection:
        connection.execute(tables.plans.insert(), row)


def load_plan(plan_id: str) -> Plan | None:
    with transaction() as connection:
        document = connection.scalar(sa.select(tables.plans.c.document).where(tables.plans.c.id == plan_id))
    return None if document is None else Plan.from_dict(document, f"The stored plan {plan_id}")
