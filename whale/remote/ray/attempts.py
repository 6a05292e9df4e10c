"""One attempt at a job on Ray: reserve the nodes, start a worker on each, and follow them to the end."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from whale.errors import InputError, LostHostError, StoppedError, UnsavedConfigError, WhaleError
from whale.inputs.units import counted
from whale.remote.ray.mirror import Mirror
from whale.remote.ray.seating import Seat, live_nodes
from whale.remote.ray.worker import Failure, Saved, Worker
from whale.service.progress import report
from whale.service.training.destinations import deliver

_POLL_S = 0.25
_SILENCE_S = 20  # after which a worker that does not answer counts as frozen
_START_WITHIN_S = 600  # for every worker to start and unpack the working folder
_CAUSE_WITHIN_S = 3  # for the host that failed first to say why
_CHECKPOINT_WITHIN_S = 600  # for the others to write their shards, after a host has failed in training


class Attempt:
    def __init__(self, seats: Sequence[Seat], job: str, places: Mapping[str, Path] | None = None) -> None:
        """`places` says where the files in the first host's `work` and `logs` are copied to, if anywhere."""
        self._seats, self._job, self._places = seats, job, places or {}
        self._workers: list[Any] = []

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Whatever happens inside, no worker and no reservation is left."""
        bundles = [{"CPU": 1.0, "GPU": float(seat.gpus)} for seat in self._seats]
        nodes = [{"ray.io/node-id": seat.node} for seat in self._seats]
        self._group = ray.util.placement_group(bundles, bundle_label_selector=nodes)
        try:
            yield
        finally:
            if self._workers:
                ray.wait([w.leave.remote() for w in self._workers], num_returns=len(self._workers), timeout=2)
            for worker in self._workers:
                ray.kill(worker)
            ray.util.remove_placement_group(self._group)

    def start_workers(self) -> list[Any]:
        for index, seat in enumerate(self._seats):
            place = PlacementGroupSchedulingStrategy(self._group, index)
            actor = ray.remote(Worker).options(
                num_cpus=1, num_gpus=seat.gpus, scheduling_strategy=place, max_concurrency=3
            )
            self._workers.append(actor.remote(self._job))
        return self._workers

    def run(
        self,
        number: int,
        archive: Any,
        request: bytes,
        listen: Callable[[int, str, Any], None],
        stops: Callable[[], bool],
    ) -> Failure | None:
        while not self._group.wait(2):
            report(f"Waiting for {counted(len(self._seats), 'Ray node')} to be free")
            if stops():
                return Failure(StoppedError("Stopped on request, before Ray's nodes were free."), is_final=True)
            if not {seat.node for seat in self._seats} <= {node.id for node in live_nodes(ray.nodes())}:
                return Failure(LostHostError("A Ray node was lost before the job could start on it."))
        report("Starting the workers")
        self.start_workers()
        try:
            calls = [worker.settle.remote(archive, number) for worker in self._workers]
            versions, addresses = zip(*ray.get(calls, timeout=_START_WITHIN_S), strict=True)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1].rstrip(".")
            message = f"Ray could not start the workers: {cause}. Check that whale-planner is on every node."
            return Failure(WhaleError(message))
        if other := next((found for found in versions if found != metadata.version("whale-planner")), None):
            raise InputError(f"A Ray node has whale-planner {other}, unlike this machine. Install one version on all.")
        calls = [w.train.remote(request, list(addresses), rank) for rank, w in enumerate(self._workers)]
        mirror = Mirror(self._workers[0], self._places)

        def listen_and_copy(rank: int, kind: str, value: Any) -> None:
            listen(rank, kind, value)
            if rank == 0 and kind in ("step", "epoch"):
                mirror.update_if_due()

        failure = self._follow(calls, addresses, listen_and_copy, stops)
        mirror.update()
        return failure

    def _follow(
        self,
        calls: list[Any],
        addresses: Sequence[str],
        listen: Callable[[int, str, Any], None],
        stops: Callable[[], bool],
    ) -> Failure | None:
        outcomes: dict[int, Failure | None] = {}
        polls = [(worker.reports.remote(False), time.monotonic()) for worker in self._workers]
        deadline, has_trained = float("inf"), False
        while len(outcomes) < len(calls) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
            for rank in (rank for rank in range(len(calls)) if rank not in outcomes):
                name, (poll, asked_at) = f"host {rank} ({addresses[rank]})", polls[rank]
                try:
                    has_ended = _is_ready(calls[rank])
                    if has_ended or _is_ready(poll):
                        polls[rank] = self._workers[rank].reports.remote(stops()), time.monotonic()
                        for kind, value in ray.get(poll) + (ray.get(polls[rank][0]) if has_ended else []):
                            listen(rank, kind, value)
                            has_trained |= kind == "step"
                    elif time.monotonic() > asked_at + _SILENCE_S:
                        outcomes[rank] = _lost(name, f"it has not answered for {_SILENCE_S} s")
                    if has_ended:
                        outcomes[rank] = ray.get(calls[rank])
                except RayError:
                    outcomes[rank] = _lost(name, "its process or its node is gone")
            for failure in filter(None, outcomes.values()):
                may_be_writing = has_trained and not isinstance(failure.error, LostHostError)
                deadline = min(
                    deadline, time.monotonic() + (_CHECKPOINT_WITHIN_S if may_be_writing else _CAUSE_WITHIN_S)
                )
        return min(filter(None, outcomes.values()), key=lambda failure: failure.is_echo, default=None)

    def fetch(self, destination: Path) -> bool:
        """Bring here what the first host saved. Return whether there was something, and it arrived."""
        try:
            saved = ray.get(self._workers[0].saved.remote(), timeout=_SILENCE_S)
            if saved:
                deliver(partial(self._copy, saved), destination)
                Mirror(self._workers[0], {"saved": destination.parent}).update()
        except RayError:
            return False
        return saved is not None

    def _copy(self, saved: Saved, path: Path) -> None:
        if path.suffix != Path(saved.path).suffix:
            raise UnsavedConfigError(saved.config_problem)
        with path.open("wb") as file:
            while chunk := ray.get(self._workers[0].read.remote(file.tell())):
                file.write(chunk)


def _lost(name: str, sign: str) -> Failure:
    return Failure(LostHostError(f"The job lost {name}: {sign}."))


def _is_ready(reference: Any) -> bool:
    return bool(ray.wait([reference], timeout=0)[0])
