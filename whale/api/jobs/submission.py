"""Check a job, unpack its folder and queue it."""

from __future__ import annotations

import hashlib
import json
import secrets
import shutil
from typing import BinaryIO

from whale.api import inputs
from whale.api.errors import ApiError, blaming
from whale.api.jobs import disk
from whale.api.jobs.archive import unpack
from whale.api.jobs.devices import Machine, ray_address, waiting_for
from whale.api.jobs.files import Site
from whale.api.schemas.jobs import JobRequest
from whale.inputs.strategy import read_strategy
from whale.ir import records
from whale.remote import limits
from whale.service.requests import PlanRequest
from whale.store import jobs

_ALWAYS_COMPARED = {
    *("model", "data", "cluster", "strategy", "plan", "steps", "epochs", "seed", "precision", "local_batch_norm"),
    *("checkpoint_every", "weights_only", "name"),
}


def submit(request: JobRequest, archive: BinaryIO, key: str | None, site: Site, machine: Machine) -> tuple[str, bool]:
    """Return the job's id, and whether this call made it."""
    given = request.model_dump(mode="json")
    fingerprint = records.digest([_asked(request), _digest(archive)])
    if earlier := _earlier(key, fingerprint):
        return earlier, False
    plan = inputs.plan_of(request.plan, request.strategy)
    with blaming("strategy"):
        read_strategy(request.strategy)
    cluster = inputs.cluster_of(request.cluster, plan, machine.cluster)
    # Ray queues for its own nodes, and only they can say what `local` is. The job's driver takes one CPU here.
    kind, count = ("cpu", 1) if ray_address() else machine.need(cluster)
    finds_its_own = ray_address() and PlanRequest(model=request.model, cluster=request.cluster, plan=plan).is_local
    if jobs.count_by_status().get("queued", 0) >= limits.QUEUED_JOBS:
        raise ApiError(429, f"{limits.QUEUED_JOBS:,} jobs are queued. Try again later.", None, {"Retry-After": "60"})
    if site.disk().is_full:
        raise ApiError(503, disk.FULL)

    job_id, is_new = secrets.token_hex(8), False
    folder = site.folder(job_id)
    try:
        unpack(archive, folder.work)
        resolved = {
            "cluster": request.cluster if finds_its_own else records.to_json(cluster),
            "plan": plan and plan.to_dict(),
        }
        folder.request.write_text(json.dumps(given | resolved))
        # The row comes last: once a job is in the store, its files are whole.
        is_new = jobs.create(
            id=job_id,
            name=request.name or request.model,
            key=key,
            fingerprint=fingerprint,
            site=site.id,
            device_kind=kind,
            device_count=count,
            progress=waiting_for(kind, count),
            request=given | {"plan": plan and plan.id},
        )
    except OSError as error:
        if disk.is_full_error(error):
            raise ApiError(503, disk.FULL) from None
        raise
    finally:
        if not is_new:
            shutil.rmtree(folder.path, ignore_errors=True)
    return (job_id, True) if is_new else (str(_earlier(key, fingerprint)), False)


def _asked(request: JobRequest) -> dict[str, object]:
    """An optional field counts only if it is used, so that a stored key still matches after an upgrade adds one."""
    used = request.model_dump(mode="json", exclude_defaults=True)
    return request.model_dump(mode="json", include=_ALWAYS_COMPARED) | used


def _digest(archive: BinaryIO) -> str:
    digest = hashlib.sha256()
    while chunk := archive.read(2**20):
        digest.update(chunk)
    archive.seek(0)
    return digest.hexdigest()


def _earlier(key: str | None, fingerprint: str) -> str | None:
    job = jobs.find_by_key(key) if key else None
    if job and job["fingerprint"] != fingerprint:
        message = f"Job {job['id']} has this key, with other arguments or files. Use a new key for a new job."
        raise ApiError(409, message, "Idempotency-Key")
    return job["id"] if job else None
