"""The schema. A change here needs a revision in `whale/migrations/versions`."""

from __future__ import annotations

from typing import Literal

import sqlalchemy as sa

JobStatus = Literal["queued", "running", "succeeded", "failed", "cancelled"]

metadata = sa.MetaData(
    naming_convention={
        "pk": "pk_%(table_name)s",
        **{kind: f"{kind}_%(table_name)s_%(column_0_name)s" for kind in ("fk", "ix", "uq")},
    }
)

profiles = sa.Table(
    "profiles",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("parameters", sa.BigInteger, nullable=False),
    sa.Column("flops_per_sample", sa.Double, nullable=False),
    sa.Column("seq_len", sa.Integer),
    sa.Column("ops", sa.Integer, nullable=False),
    sa.Column("document", sa.JSON, nullable=False),  # the profile without its ops
    sa.Column("label", sa.Text),  # the name that someone gave it
    sa.Column("precision", sa.Text),
    sa.Column("trainable_parameters", sa.BigInteger),
    sa.Column("fixed_batch_size", sa.Integer),  # of a model that does not scale with its batch
    sa.Column("config", sa.JSON),  # a preset's name, a hub's model or a config's content, to trace it again from
)

# Figures are for one sample, or for a fixed batch. FLOPs and bytes are floats because a large op's can pass 2**63.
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
    sa.Column("batch_size", sa.Integer, nullable=False),
    sa.Column("devices_used", sa.Integer, nullable=False),
    sa.Column("peak_memory_bytes", sa.BigInteger, nullable=False),
    sa.Column("fits", sa.Boolean, nullable=False),
    sa.Column("candidates", sa.Integer, nullable=False),  # how many its search priced
    sa.Column("words", sa.Text, nullable=False),  # its names and settings in lower case, for searches
    sa.Column("label", sa.Text),  # the name that someone gave it
    sa.Column("profile", sa.String(16)),
    sa.Column("precision", sa.Text),
    sa.Column("runtime", sa.Text),
    sa.Column("attention", sa.Text),
    sa.Column("seq_len", sa.Integer),
    sa.Column("lora", sa.Integer),
    sa.Column("aim", sa.JSON),  # of its search, if it had one
    sa.Index(None, "created_at", "id", "words"),  # a search reads only this
)

# Apart from the summaries, so that searching those reads little.
plan_documents = sa.Table(
    "plan_documents",
    metadata,
    sa.Column("id", sa.String(16), sa.ForeignKey("plans.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("document", sa.Text, nullable=False),  # JSON, which the service sends without parsing it
)

# Requests for a profile, a plan or an estimate. The id is a digest of the request.
requests = sa.Table(
    "requests",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("status", sa.String(16), nullable=False),  # queued, running, answered or failed
    sa.Column("seen_at", sa.DateTime(timezone=True), nullable=False),  # by the process that works on it
    sa.Column("progress", sa.Text, nullable=False),
    sa.Column("http_status", sa.Integer),
    sa.Column("answer", sa.Text),  # JSON: the result or the error
    sa.Column("task", sa.Text),  # JSON, until it is answered
    sa.Index(None, "status", "seen_at"),
)

jobs = sa.Table(
    "jobs",
    metadata,
    sa.Column("id", sa.String(16), primary_key=True),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False, index=True),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("status", sa.String(16), nullable=False, index=True),
    sa.Column("key", sa.Text, unique=True),  # the submitter's idempotency key
    sa.Column("fingerprint", sa.String(16), nullable=False),  # of the request and the archive
    sa.Column("site", sa.String(16), nullable=False),  # the WHALE_HOME that holds its files
    sa.Column("device_kind", sa.String(8), nullable=False),
    sa.Column("device_count", sa.Integer, nullable=False),
    sa.Column("slots", sa.JSON, nullable=False),  # the devices of that kind that it was given
    sa.Column("started_at", sa.DateTime(timezone=True)),
    sa.Column("finished_at", sa.DateTime(timezone=True)),
    sa.Column("progress", sa.Text, nullable=False),
    sa.Column("cancel_requested", sa.Boolean, nullable=False),
    sa.Column("error", sa.Text),
    sa.Column("exit_status", sa.Integer),
    sa.Column("plan_id", sa.String(16)),
    sa.Column("steps_done", sa.Integer, nullable=False),
    sa.Column("steps_total", sa.BigInteger),
    sa.Column("loss", sa.Double),
    sa.Column("predicted_step_time_s", sa.Double),
    sa.Column("measured_step_time_s", sa.Double),
    sa.Column("model_file", sa.Text),
    sa.Column("devices", sa.JSON, nullable=False),
    sa.Column("request", sa.JSON, nullable=False),
    sa.Column("open_line", sa.Text),  # the log's last line, while the job still draws it
)

# One row for each time that a job's processes start.
job_attempts = sa.Table(
    "job_attempts",
    metadata,
    sa.Column("job_id", sa.String(16), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("number", sa.Integer, primary_key=True),  # from 1
    sa.Column("started_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("finished_at", sa.DateTime(timezone=True)),
    sa.Column("status", sa.String(16), nullable=False),  # running, interrupted, succeeded, failed or cancelled
    sa.Column("cause", sa.Text),  # why it was interrupted, or failed
    sa.Column("from_step", sa.Integer, nullable=False),  # of the checkpoint that it went on from, or 0
    sa.Column("to_step", sa.Integer),  # the last that it reported, once it has ended
)

job_epochs = sa.Table(
    "job_epochs",
    metadata,
    sa.Column("job_id", sa.String(16), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("epoch", sa.Integer, primary_key=True),  # from 1
    sa.Column("step", sa.Integer, nullable=False),  # its last
    sa.Column("metrics", sa.JSON, nullable=False),
)

job_logs = sa.Table(
    "job_logs",
    metadata,
    sa.Column("job_id", sa.String(16), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("position", sa.Integer, primary_key=True),  # from 1
    sa.Column("text", sa.Text, nullable=False),
)

job_steps = sa.Table(
    "job_steps",
    metadata,
    sa.Column("job_id", sa.String(16), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    sa.Column("step", sa.Integer, primary_key=True),  # from 1
    sa.Column("loss", sa.Double),
    sa.Column("step_time_s", sa.Double, nullable=False),
    sa.Column("samples_per_s", sa.Double, nullable=False),
)

# What `whale calibrate` found. Machines that share a database each have their own rows.
calibrations = sa.Table(
    "calibrations",
    metadata,
    sa.Column("machine", sa.String(16), primary_key=True),
    sa.Column("device", sa.Text, primary_key=True),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False, index=True),
    sa.Column("document", sa.JSON, nullable=False),  # a node with the measured rates
)

op_times = sa.Table(
    "op_times",
    metadata,
    sa.Column("machine", sa.String(16), primary_key=True),
    sa.Column("id", sa.String(16), primary_key=True),  # a digest of the device, the op and its size
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False, index=True),
    sa.Column("document", sa.JSON, nullable=False),
)

runs = sa.Table(
    "runs",
    metadata,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
    sa.Column("machine", sa.String(16), nullable=False),
    sa.Column("plan_id", sa.String(16), nullable=False),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("strategy", sa.Text, nullable=False),
    sa.Column("predicted_step_time_s", sa.Double, nullable=False),
    sa.Column("measured_step_time_s", sa.Double, nullable=False),
)
