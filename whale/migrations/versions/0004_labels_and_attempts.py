"""Labels, the settings that tell plans and profiles apart in a list, and a job's attempts and epochs."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"

_PLANS: dict[str, Any] = {
    **dict.fromkeys(("label", "precision", "runtime", "attention"), sa.Text),
    **dict.fromkeys(("seq_len", "lora"), sa.Integer),
    "profile": sa.String(16),
    "aim": sa.JSON,
}
_PROFILES: dict[str, Any] = {
    **dict.fromkeys(("label", "precision"), sa.Text),
    "trainable_parameters": sa.BigInteger,
    "fixed_batch_size": sa.Integer,
    "config": sa.JSON,
}


def upgrade() -> None:
    for table, columns in (("plans", _PLANS), ("profiles", _PROFILES), ("jobs", {"open_line": sa.Text})):
        for name, kind in columns.items():
            op.add_column(table, sa.Column(name, kind))
    _summarise_plans()
    _summarise_profiles()
    _create_attempts()
    _create_series(
        "job_epochs",
        "epoch",
        sa.Column("step", sa.Integer, nullable=False),
        sa.Column("metrics", sa.JSON, nullable=False),
    )


def _table(name: str, columns: dict[str, Any]) -> sa.TableClause:
    return sa.table(name, *(sa.column(column, kind) for column, kind in columns.items()))


def _summarise_plans() -> None:
    connection = op.get_bind()
    plans = _table("plans", {"id": sa.Text, "words": sa.Text, **_PLANS})
    documents = _table("plan_documents", {"id": sa.Text, "document": sa.Text})
    for plan_id, words in connection.execute(sa.select(plans.c.id, plans.c.words)).all():
        plan = json.loads(
            connection.execute(sa.select(documents.c.document).where(documents.c.id == plan_id)).scalar_one()
        )
        settings = {name: plan.get(name) for name in ("precision", "runtime")}
        settings["attention"] = plan.get("attention", "standard")
        summary = {
            **settings,
            "seq_len": plan["seq_len"],
            "profile": plan["model"]["profile"],
            "aim": plan["search"].get("aim"),
            "words": " ".join([words, *(setting.lower() for setting in settings.values() if setting)]),
        }
        connection.execute(plans.update().where(plans.c.id == plan_id).values(summary))


def _summarise_profiles() -> None:
    connection = op.get_bind()
    profiles = _table("profiles", {"id": sa.Text, "document": sa.JSON, **_PROFILES})
    ops = _table("ops", {"profile_id": sa.Text, "type": sa.Text, "flops": sa.Double, "document": sa.JSON})
    is_product = sa.or_(*(ops.c.type.contains(word) for word in ("MatMul", "Conv", "Einsum")))
    for profile_id in connection.scalars(sa.select(profiles.c.id)).all():
        this = profiles.c.id == profile_id
        profile = connection.execute(sa.select(profiles.c.document).where(this)).scalar_one()
        products = sa.select(ops.c.document).where(ops.c.profile_id == profile_id, is_product)
        largest = connection.scalar(products.order_by(ops.c.flops.desc()).limit(1))
        graph = profile["graph"]
        summary = {
            "precision": _precision(graph, largest),
            "trainable_parameters": profile["trainable_parameters"],
            "fixed_batch_size": graph["tensors"][graph["inputs"][0]]["shape"][0]
            if profile.get("fixed_batch")
            else None,
        }
        connection.execute(profiles.update().where(this).values(summary))


def _precision(graph: dict[str, Any], largest_product: dict[str, Any] | None) -> str | None:
    """A 16-bit product on weights of another type is mixed precision."""
    if largest_product is None:
        return None
    dtype: str = graph["tensors"][largest_product["outputs"][0]]["dtype"]
    stored = {graph["tensors"][variable["tensor"]]["dtype"] for variable in graph["variables"]}
    return f"mixed_{dtype}" if dtype in ("float16", "bfloat16") and dtype not in stored else dtype


def _create_attempts() -> None:
    _create_series(
        "job_attempts",
        "number",
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("finished_at", sa.DateTime(timezone=True)),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("cause", sa.Text),
        sa.Column("from_step", sa.Integer, nullable=False),
        sa.Column("to_step", sa.Integer),
    )
    # Only a job's last attempt was kept. One that is queued again was interrupted at an unknown time.
    op.execute(
        "INSERT INTO job_attempts (job_id, number, started_at, finished_at, status, cause, from_step, to_step) "
        "SELECT id, 1, started_at, CASE status WHEN 'queued' THEN started_at ELSE finished_at END, "
        "CASE status WHEN 'queued' THEN 'interrupted' ELSE status END, error, 0, "
        "CASE status WHEN 'running' THEN NULL ELSE steps_done END FROM jobs WHERE started_at IS NOT NULL"
    )


def _create_series(table: str, counter: str, *columns: sa.Column[Any]) -> None:
    op.create_table(
        table,
        sa.Column("job_id", sa.String(16), nullable=False),
        sa.Column(counter, sa.Integer, nullable=False),
        *columns,
        sa.PrimaryKeyConstraint("job_id", counter, name=f"pk_{table}"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=f"fk_{table}_job_id", ondelete="CASCADE"),
    )
