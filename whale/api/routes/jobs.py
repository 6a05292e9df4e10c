"""Submit, follow, cancel, retry and delete jobs."""

from __future__ import annotations

import asyncio
import json
from typing import Annotated, Any

from fastapi import APIRouter, File, Form, Header, Response, UploadFile
from fastapi.responses import FileResponse, StreamingResponse
from pydantic import ValidationError

from whale.api.errors import ApiError, documented, found, invalid
from whale.api.jobs import ended
from whale.api.jobs.folder_tar import FolderTar, tar_of
from whale.api.jobs.submission import submit
from whale.api.routes.parameters import After, Id, Paging, TheService, attachment, paged
from whale.api.schemas import jobs as jobs_schemas
from whale.api.schemas.common import Page
from whale.api.schemas.jobs import JobSummary, Logs, Steps
from whale.store import jobs, queries
from whale.store.tables import JobStatus

router = APIRouter(prefix="/v1/jobs", tags=["jobs"], responses=documented(404))

_LOG_PARTS = 100  # in one answer
_STEPS = 5000
_EPOCHS = 1000


@router.post(
    "",
    status_code=201,
    responses={200: {"model": jobs_schemas.Job, "description": "The job that already has this key."}}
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
) -> jobs_schemas.Job:
    try:
        body = jobs_schemas.JobRequest.model_validate_json(request)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    key = idempotency_key or None
    job_id, is_new = await asyncio.to_thread(submit, body, archive.file, key, service.site, service.machine)
    response.status_code = 201 if is_new else 200
    response.headers["Location"] = f"/v1/jobs/{job_id}"
    return await asyncio.to_thread(get_job, job_id, service)


@router.get("", response_model=Page[JobSummary])
def list_jobs(window: Paging, status: JobStatus | None = None) -> Response:
    """Newest first."""
    return paged(Page[JobSummary], jobs.listing(status, window), window)


@router.get("/{id}")
def get_job(id: Id, service: TheService) -> jobs_schemas.Job:
    job = found(jobs.find(id), "job", id)
    plan = job["plan_id"] and queries.plan_json(job["plan_id"])
    folder = service.site.folder(job["id"])
    step, _ = folder.last_checkpoint() or (None, None)
    job |= {"epochs": jobs.epochs(job["id"], _EPOCHS), "has_log_dir": folder.log_dir.is_dir()}
    return jobs_schemas.Job(**job, plan=json.loads(plan) if plan else None, checkpoint_step=step)


@router.delete("/{id}", status_code=204, responses=documented(409))
async def delete_job(id: Id, service: TheService) -> None:
    """Remove a job that has ended, with its folder, model, checkpoints, log and steps. Its plan stays."""
    await asyncio.to_thread(ended.delete, id, service.site)


@router.get("/{id}/logs")
def get_logs(id: Id, after: After = 0) -> Logs:
    tail = found(jobs.logs(id, after, _LOG_PARTS), "job", id)
    open_line = "" if tail.done or len(tail.rows) == _LOG_PARTS else jobs.open_line(id)
    return Logs(text="".join(row["text"] for row in tail.rows), open_line=open_line, next=tail.next, done=tail.done)


@router.get("/{id}/steps", response_model=Steps)
def get_steps(id: Id, after: After = 0) -> Any:
    """Loss and throughput by step."""
    tail = found(jobs.steps(id, after, _STEPS), "job", id)
    return {"items": tail.rows, "next": tail.next, "done": tail.done}


@router.post("/{id}/cancel")
def cancel_job(id: Id, service: TheService) -> jobs_schemas.Job:
    """A job that has ended stays as it is."""
    jobs.cancel(id)
    return get_job(id, service)


@router.post("/{id}/retry", responses=documented(409))
async def retry_job(id: Id, service: TheService) -> jobs_schemas.Job:
    """Queue a failed or cancelled job again, under the same id. It goes on from its last checkpoint, if it has one."""
    await asyncio.to_thread(ended.retry, id, service.site)
    return await asyncio.to_thread(get_job, id, service)


@router.get(
    "/{id}/checkpoint",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/x-tar": {}}}, **documented(409)},
)
def get_checkpoint(id: Id, service: TheService) -> StreamingResponse:
    """The last checkpoint, as a .tar of its folder. A job that has succeeded keeps none."""
    job = found(jobs.find(id), "job", id)
    checkpoint = ended.own_folder(job, service.site).last_checkpoint()
    if checkpoint is None:
        raise ApiError(409, f"Job {id} has no checkpoint. Its status is {job['status']}.")
    _, folder = checkpoint
    try:
        archive = FolderTar(folder)
    except FileNotFoundError:
        raise ApiError(
            503, "The job has just replaced that checkpoint. Ask again.", None, {"Retry-After": "1"}
        ) from None
    headers = attachment(f"{id}-{folder.name}.tar") | {"Content-Length": str(archive.size_bytes)}
    return StreamingResponse(archive.chunks(), media_type="application/x-tar", headers=headers)


@router.get(
    "/{id}/log-dir",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/x-tar": {}}}, **documented(409)},
)
def get_log_dir(id: Id, service: TheService) -> StreamingResponse:
    """A .tar of the logs for TensorBoard and `history.csv`. What the job's own code has written is under `files`."""
    job = found(jobs.find(id), "job", id)
    folder = ended.own_folder(job, service.site)
    if not folder.log_dir.is_dir():
        raise ApiError(409, f"Job {id} has no folder of logs, since it has not begun to train.")
    files = {f"logs/{name}": path for name, path in folder.outputs().items()}
    return StreamingResponse(tar_of(files), media_type="application/x-tar", headers=attachment(f"{id}-logs.tar"))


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
