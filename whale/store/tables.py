"""The schema. A change here needs a revision in `whale/migrations/versions`."""

from __future__ import annotations

import sqlalchemy as sa

metadata = sa.MetaData(naming_convention={"pk": "pk_%(table_name)s", "fk": "fk_%(table_name)s_%(column_0_name)s"})

profiles = sa.Table(
    "profiles",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("parameters", sa.BigInteger, nullable=False),
    sa.Column("document", sa.JSON, nullable=False),  # the profile without its ops
)

# Figures are for one sample. FLOPs and bytes are floats because a large op's can pass 2**63.
ops = sa.Table(
    "ops",
    metadata,
    sa.Column("profile_id", sa.String(16), sa.ForeignKey("profiles.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("type", sa.Text, nullable=False),
    sa.Column("layer", sa.Text, nullable=False),
    sa.Column("flops", sa.Double, nullable=False),
    sa.Column("backward_flops", sa.Double, nullable=False),
    sa.Column("bytes", sa.Double, nullable=False),
    sa.Column("parameters", sa.BigInteger, nullable=False),
    sa.Column("input_shapes", sa.JSON, nullable=False),
    sa.Column("output_shapes", sa.JSON, nullable=False),
    sa.Column("document", sa.JSON, nullable=False),  # the op as the profile's file has it
)

plans = sa.Table(
    "plans",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("cluster", sa.Text, nullable=False),
    sa.Column("strategy", sa.Text, nullable=False),
    sa.Column("step_time_s", sa.Double, nullable=False),
    sa.Column("document", sa.JSON, nullable=False),
)
