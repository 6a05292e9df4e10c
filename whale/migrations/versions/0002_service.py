"""Summaries to list and search, and the service's requests and jobs."""

import json
from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    _summarise_profiles()
    _summarise_plans()
    op.create_table(
        "requests",
        sa.Column("id", sa.String(16), nullable=False),
        sa.Column("status", sa.String(16), nullable=False),
        sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("progress", sa.Text, nullable=False),
        sa.Column("http_status", sa.Integer),
        sa.Column("answer", sa.Text),
        sa.Column("task", sa.Text),
        sa.PrimaryKeyConstraint("id", name="pk_requests"),
    )
    op.create_index("ix_requests_status", "requests", ["status", "seen_at"])
    _create_jobs()


def _required(name: str, kind: Any) -> sa.Column[Any]:
    """A column that can be added to a table with rows."""
    return sa.Column(name, kind, nullable=False, server_default="0")


def _summarise_profiles() -> None:
    # Added in place: rebuilding the table, as SQLite needs for other changes, would cascade to its ops.
    for column in (
        _required("flops_per_sample", sa.Double),
        sa.Column("seq_len", sa.Integer),
        _required("ops", sa.Integer),
    ):
        op.add_column("profiles", column)
    connection = op.get_bind()
    profiles = sa.table(
        "profiles", *map(sa.column, ("id", "flops_per_sample", "seq_len", "ops")), sa.column("document", sa.JSON)
    )
    ops = sa.table("ops", sa.column("profile_id"))
    for profile_id in connection.scalars(sa.select(profiles.c.id)).all():
        this = profiles.c.id == profile_id
        document = connection.execute(sa.select(profiles.c.document).where(this)).scalar_one()
        count = connection.scalar(sa.select(sa.func.count()).where(ops.c.profile_id == profile_id))
        values = {
            "flops_per_sample": float(document["flops_per_sample"]),
            "seq_len": document.get("seq_len"),
            "ops": count,
        }
        connection.execute(profiles.update().where(this).values(values))


def _summarise_plans() -> None:
    added = {
        "batch_size": sa.Integer,
        "devices_used": sa.Integer,
        "peak_memory_bytes": sa.BigInteger,
        "fits": sa.Boolean,
        "candidates": sa.Integer,
        "words": sa.Text,
    }
    for name, kind in added.items():
        op.add_column("plans", _required(name, kind))
    documents = op.create_table(
        "plan_documents",
        sa.Column("id", sa.String(16), nullable=False),
        sa.Column("document", sa.Text, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_plan_documents"),
        sa.ForeignKeyConstraint(["id"], ["plans.id"], name="fk_plan_documents_id", ondelete="CASCADE"),
    )
    connection = op.get_bind()
    plans = sa.table("plans", *map(sa.column, ("id", *added)), sa.column("document", sa.JSON))
    for plan_id in connection.scalars(sa.select(plans.c.id)).all():
        this = plans.c.id == plan_id
        plan = connection.execute(sa.select(plans.c.document).where(this)).scalar_one()
        names = (plan_id, plan["model"]["name"], plan["cluster"]["name"], plan["strategy"])
        summary = {
            **{name: plan[name] for name in ("batch_size", "devices_used")},
            **{name: plan["estimate"][name] for name in ("peak_memory_bytes", "fits")},
            "candidates": plan["search"]["candidates"],
            "words": " ".join(name.lower()[:200] for name in names),
        }
        connection.execute(plans.update().where(this).values(summary))
        connection.execute(documents.insert(), {"id": plan_id, "document": json.dumps(plan)})
    op.drop_column("plans", "document")
    op.create_index("ix_plans_created_at", "plans", ["created_at", "id", "words"])


def _create_jobs() -> None:
    op.create_table(
        "jobs",
        sa.Column("id", sa.String(16), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "progress")),
        *(sa.Column(name, sa.String(16), nullable=False) for name in ("status", "fingerprint", "site")),
        sa.Column("device_kind", sa.String(8), nullable=False),
        *(sa.Column(name, sa.Integer, nullable=False) for name in ("device_count", "steps_done")),
        *(sa.Column(name, sa.DateTime(timezone=True)) for name in ("started_at", "finished_at")),
        sa.Column("cancel_requested", sa.Boolean, nullable=False),
        *(sa.Column(name, sa.Text) for name in ("key", "error", "model_file")),
        sa.Column("exit_status", sa.Integer),
        sa.Column("plan_id", sa.String(16)),
        sa.Column("steps_total", sa.BigInteger),
        *(sa.Column(name, sa.Double) for name in ("loss", "predicted_step_time_s", "measured_step_time_s")),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("slots", "devices", "request")),
        sa.PrimaryKeyConstraint("id", name="pk_jobs"),
        sa.UniqueConstraint("key", name="uq_jobs_key"),
    )
    for column in ("created_at", "status"):
        op.create_index(f"ix_jobs_{column}", "jobs", [column])
    _create_series("job_logs", "position", sa.Column("text", sa.Text, nullable=False))
    speeds = (sa.Column(name, sa.Double, nullable=False) for name in ("step_time_s", "samples_per_s"))
    _create_series("job_steps", "step", sa.Column("loss", sa.Double), *speeds)


def _create_series(table: str, counter: str, *columns: sa.Column[Any]) -> None:
    op.create_table(
        table,
        sa.Column("job_id", sa.String(16), nullable=False),
        sa.Column(counter, sa.Integer, nullable=False),
        *columns,
        sa.PrimaryKeyConstraint("job_id", counter, name=f"pk_{table}"),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=f"fk_{table}_job_id", ondelete="CASCADE"),
    )
