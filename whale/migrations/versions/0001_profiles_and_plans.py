"""Profiles with their ops, and plans."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "profiles",
        sa.Column("id", sa.String(16), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("parameters", sa.BigInteger, nullable=False),
        sa.Column("document", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_profiles"),
    )
    op.create_table(
        "ops",
        sa.Column("profile_id", sa.String(16), nullable=False),
        sa.Column("position", sa.Integer, nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("name", "type", "layer")),
        *(sa.Column(name, sa.Double, nullable=False) for name in ("flops", "backward_flops", "bytes")),
        sa.Column("parameters", sa.BigInteger, nullable=False),
        *(sa.Column(name, sa.JSON, nullable=False) for name in ("input_shapes", "output_shapes", "document")),
        sa.PrimaryKeyConstraint("profile_id", "position", name="pk_ops"),
        sa.ForeignKeyConstraint(["profile_id"], ["profiles.id"], name="fk_ops_profile_id", ondelete="CASCADE"),
    )
    op.create_table(
        "plans",
        sa.Column("id", sa.String(16), nullable=False),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        *(sa.Column(name, sa.Text, nullable=False) for name in ("model", "cluster", "strategy")),
        sa.Column("step_time_s", sa.Double, nullable=False),
        sa.Column("document", sa.JSON, nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_plans"),
    )
