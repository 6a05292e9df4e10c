"""Start queued jobs on free devices, in order, and notice jobs whose processes have gone.

A job's lock is taken before the job is claimed and is inherited by its supervisor. So a job that is running in the
store while its lock is free has certainly died, whichever service process looks, and whenever.
"""

from __future__ import annotations

import logging
import os
import subprocess
import sys

from whale.api.jobs.devices import Machine
from whale.api.jobs.files import Site, locked
from whale.api.jobs.log import Log
from whale.api.jobs.resumption import resume
from whale.store import jobs
from whale.store.database import home
from whale.store.listings import Row

_log = logging.getLogger(__name__)
_LOST = "The job's processes ended without a result: they were killed, or the service's machine or container stopped."


class Scheduler:
    def __init__(self, site: Site, machine: Machine) -> None:
        self._site, self._machine = site, machine
        self._children: list[subprocess.Popen[bytes]] = []

    def tick(self) -> None:
        self._children = [child for child in self._children if child.poll() is None]
        # Service processes on one machine take turns, so that no device is given twice.
        with locked(self._site.lock) as turn:
            if turn is not None:
                self._schedule(jobs.unfinished(self._site.id))

    def _schedule(self, unfinished: list[Row]) -> None:
        running = [job for job in unfinished if job["status"] == "running" and self._is_alive(job["id"])]
        for kind in ("cpu", "gpu"):
            capacity = self._machine.capacity(kind)
            taken = {slot for job in running if job["device_kind"] == kind for slot in job["slots"]}
            free = [slot for slot in range(capacity) if slot not in taken]
            for job in (job for job in unfinished if job["status"] == "queued" and job["device_kind"] == kind):
                # CPU devices are logical, so a job that wants more than there are runs alone.
                count = min(job["device_count"], capacity) if kind == "cpu" else job["device_count"]
                if count > capacity:
                    self._refuse(job["id"], f"The job needs {count} GPUs, and the service now has {capacity}.")
                elif count > len(free):
                    break  # later jobs wait too, or small ones could keep a large one out for ever
                elif self._start(job["id"], kind, free[:count]):
                    free = free[count:]

    def _is_alive(self, job_id: str) -> bool:
        folder = self._site.folder(job_id)
        if folder.path.is_dir():
            with locked(folder.lock) as free:
                if free is None:
                    return True
        folder.clear_scratch()
        Log(job_id).flush()  # which ends the line that the job was drawing
        ran_until = folder.last_seen_at()
        if resume(folder, _LOST, ran_until):
            _log.warning("Job %s was interrupted, and will resume from its checkpoint", job_id)
        elif (jobs.find(job_id) or {}).get("cancel_requested"):
            jobs.finish(job_id, "cancelled", 1, None, ran_until)
        elif jobs.finish(job_id, "failed", 1, f"{_LOST} Retry it to start it again.", ran_until):
            _log.warning("Job %s has died", job_id)
        return False

    def _refuse(self, job_id: str, cause: str) -> None:
        from_step, _ = self._site.folder(job_id).last_checkpoint() or (0, None)
        jobs.claim(job_id, [], from_step)  # unless it is ours already
        jobs.finish(job_id, "failed", 1, cause)

    def _start(self, job_id: str, kind: str, slots: list[int]) -> bool:
        folder = self._site.folder(job_id)
        # The supervisor needs the database. It gives the job's own code much less.
        environment = {name: value for name, value in os.environ.items() if name != "WHALE_TOKEN"}
        environment |= {"WHALE_HOME": str(home()), "WHALE_JOB_ID": job_id, **self._machine.environment(slots, kind)}
        try:
            with locked(folder.lock) as lock:
                from_step, _ = folder.last_checkpoint() or (0, None)
                if lock is None or not jobs.claim(job_id, slots, from_step):
                    return False
                with (folder.path / "supervisor.log").open("ab") as log:
                    child = subprocess.Popen(
                        [sys.executable, "-P", "-m", "whale.api.jobs.supervisor", str(folder.path)],
                        env=environment,
                        stdin=subprocess.DEVNULL,
                        stdout=log,
                        stderr=log,
                        pass_fds=[lock],
                        start_new_session=True,
                    )
        except OSError as error:
            self._refuse(job_id, f"The job could not be started: {error}. Mend that, and retry it.")
            return False
        self._children.append(child)
        _log.info("Job %s started on %s devices %s", job_id, kind.upper(), slots)
        return True
