"""Submit, follow and cancel jobs."""

from __future__ import annotations

import asyncio
import json
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, Header, Response, UploadFile
from fastapi.responses import FileResponse
from pydantic import ValidationError

from whale.api import schemas
from whale.api.errors import ApiError, documented, found, invalid
from whale.api.jobs.submission import submit
from whale.api.routes.parameters import After, Id, Paging, TheService, paged
from whale.store import jobs, queries
from whale.store.tables import JobStatus

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], responses=documented(404))

_LOG_PARTS = 100  # in one answer
_STEPS = 5000


@router.post(
    "",
    status_code=201,
    responses={200: {"model": schemas.Job, "description": "The job that already has this key."}}
    | documented(400, 409, 413, 429),
)
async def create_job(
    service: TheService,
    response: Response,
    request: Annotated[
        str, Form(description="A JobRequest as JSON.", examples=['{"model": "a.py:model", "data": "a.py:data"}'])
    ],
    archive: Annotated[UploadFile, File(description="The working folder as a .tar.gz of plain files and folders.")],
    idempotency_key: Annotated[
        str | None, Header(max_length=200, description="Makes it safe to send this again.")
    ] = None,
) -> schemas.Job:
    try:
        body = schemas.JobRequest.model_validate_json(request)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    key = idempotency_key or None
    job_id, is_new = await asyncio.to_thread(submit, body, archive.file, key, service.site, service.machine)
    response.status_code = 201 if is_new else 200
    response.headers["Location"] = f"/v1/jobs/{job_id}"
    return await asyncio.to_thread(get_job, job_id)


@router.get("", response_model=schemas.Page[schemas.JobSummary])
def list_jobs(window: Paging, status: JobStatus | None = None) -> Response:
    """Newest first."""
    return paged(schemas.Page[schemas.JobSummary], jobs.listing(status, window), window)


@router.get("/{id}")
def get_job(id: Id) -> schemas.Job:
    job = found(jobs.find(id), "job", id)
    plan = job["plan_id"] and queries.plan_json(job["plan_id"])
    return schemas.Job(**job, plan=json.loads(plan) if plan else None)


@router.get("/{id}/logs")
def get_logs(id: Id, after: After = 0) -> schemas.Logs:
    tail = found(jobs.logs(id, after, _LOG_PARTS), "job", id)
    return schemas.Logs(text="".join(row["text"] for row in tail.rows), next=tail.next, done=tail.done)


@router.get("/{id}/steps", response_model=schemas.Steps)
def get_steps(id: Id, after: After = 0) -> Any:
    """Loss and throughput by step."""
    tail = found(jobs.steps(id, after, _STEPS), "job", id)
    return {"items": tail.rows, "next": tail.next, "done": tail.done}


@router.post("/{id}/cancel")
def cancel_job(id: Id) -> schemas.Job:
    """A job that has ended stays as it is."""
    jobs.cancel(id)
    return get_job(id)


@router.get(
    "/{id}/model",
    response_class=FileResponse,
    responses={200: {"content": {"application/octet-stream": {}}}, **documented(409)},
)
def get_model(id: Id, service: TheService) -> FileResponse:
    """The trained model."""
    job = found(jobs.find(id), "job", id)
    if not job["model_file"]:
        raise ApiError(409, f"Job {id} has no trained model: its status is {job['status']}.")
    path = service.site.folder(id).path / job["model_file"]
    if not path.is_file():
        cause = (
            "was deleted" if job["site"] == service.site.id else "is with the service that took the job. Ask that one"
        )
        raise ApiError(404, f"The model of job {id} {cause}.")
    return FileResponse(path, media_type="application/octet-stream", filename=path.name)
