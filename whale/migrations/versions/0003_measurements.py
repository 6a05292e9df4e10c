"""Calibrations, op times, and the measured step time of finished runs."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    for name, key in (("calibrations", sa.Column("device", sa.Text)), ("op_times", sa.Column("id", sa.String(16)))):
        op.create_table(
            name,
            sa.Column("machine", sa.String(16), nullable=False),
            key,
            sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
            sa.Column("document", sa.JSON, nullable=False),
            sa.PrimaryKeyConstraint("machine", key.name, name=f"pk_{name}"),
        )
        op.create_index(f"ix_{name}_created_at", name, ["created_at"])
    op.create_table(
        "runs",
        sa.Column("id", sa.Integer, nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("machine", sa.String(16), nullable=False),
        sa.Column("plan_id", sa.String(16), nullable=False),
        sa.Column("model", sa.Text, nullable=False),
        sa.Column("strategy", sa.Text, nullable=False),
        sa.Column("predicted_step_time_s", sa.Double, nullable=False),
        sa.Column("measured_step_time_s", sa.Double, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_runs"),
    )
