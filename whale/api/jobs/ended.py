"""Retry or delete a job that has ended.

Both hold the site's lock, as the scheduler does when it starts a job. So no job starts while its files are removed.
"""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from whale.api.errors import ApiError, found
from whale.api.jobs import disk
from whale.api.jobs.devices import waiting_for
from whale.api.jobs.files import JobFolder, Site, locked
from whale.api.jobs.log import Log
from whale.store import deletion, jobs
from whale.store.listings import Row


def retry(job_id: str, site: Site) -> None:
    with locked(site.lock, wait=True):
        job = found(jobs.find(job_id), "job", job_id)
        if job["status"] not in jobs.RETRIABLE:
            raise ApiError(409, f"Only a failed or cancelled job can be retried, and job {job_id} is {job['status']}.")
        folder = own_folder(job, site)
        if not folder.request.is_file() or not folder.work.is_dir():
            raise ApiError(409, f"The files of job {job_id} are gone from WHALE_HOME. Submit it again.")
        if site.disk().is_full:
            raise ApiError(503, disk.FULL)
        folder.restarts.unlink(missing_ok=True)
        if job["error"]:  # which the job's own record is about to forget
            log = Log(job_id)
            log.note(f"The job failed: {job['error']}")
            log.flush()
        step, _ = folder.last_checkpoint() or (0, None)
        jobs.retry(job_id, step, waiting_for(job["device_kind"], job["device_count"]))


def delete(job_id: str, site: Site) -> None:
    """The files go first: on a full disk the database needs their room, and a second call can finish a broken one."""
    with locked(site.lock, wait=True):
        job = found(jobs.find(job_id), "job", job_id)
        if job["status"] in jobs.UNFINISHED:
            raise ApiError(409, f"Job {job_id} is {job['status']}. Cancel it first.")
        _remove(own_folder(job, site))
        deletion.delete_job(job_id)


def own_folder(job: Row, site: Site) -> JobFolder:
    if job["site"] != site.id:
        raise ApiError(409, f"The files of job {job['id']} are with the service that took the job. Ask that one.")
    return site.folder(job["id"])


def _remove(folder: JobFolder) -> None:
    if not folder.path.exists():
        return
    try:
        folder.request.unlink(missing_ok=True)  # so that what an error leaves cannot be retried
        shutil.rmtree(folder.path, ignore_errors=True)  # its supervisor may still be removing the checkpoints
        if folder.path.exists():
            _make_writable(folder)
            shutil.rmtree(folder.path)
    except OSError as error:
        raise ApiError(503, f"Cannot delete {error.filename}: {error.strerror}. Mend that, and try again.") from None


def _make_writable(folder: JobFolder) -> None:
    """A job can leave read-only folders, as caches of downloads do. Links are not followed."""
    for parent, names, _ in os.walk(folder.path):
        for path in (Path(parent, name) for name in names):
            if not path.is_symlink():
                path.chmod(0o700)
