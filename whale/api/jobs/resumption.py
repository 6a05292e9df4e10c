"""Queue an interrupted job again, to go on from its checkpoint."""

from __future__ import annotations

from datetime import datetime

from whale.api.jobs.files import JobFolder
from whale.store import jobs

RESUMPTIONS = 3


def resume(folder: JobFolder, cause: str, ran_until: datetime | None = None) -> bool:
    """False if the job has no checkpoint, was cancelled, has been resumed too often, or has a full disk."""
    count = len(folder.restarts.read_text()) if folder.restarts.exists() else 0
    if count >= RESUMPTIONS or folder.last_checkpoint() is None:
        return False
    try:
        folder.restarts.write_text("\n" * (count + 1))
    except OSError:
        return False
    progress = f"Interrupted; waiting to resume ({count + 1} of {RESUMPTIONS})"
    return jobs.requeue(folder.path.name, progress, cause, ran_until)
