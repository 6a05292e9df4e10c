"""Run a job on Ray, and restart it from its checkpoint on the nodes that are left. This never imports TensorFlow."""

from __future__ import annotations

import io
import logging
import os
import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whale.errors import InputError, LostHostError, WhaleError
from whale.inputs.models import Config
from whale.ir import records
from whale.ir.plan import Plan
from whale.ir.results import Run
from whale.remote import packing
from whale.remote.ray import seating
from whale.remote.ray.worker import Failure
from whale.service import plans
from whale.service.progress import report
from whale.service.training import folder_lock
from whale.service.training.destinations import check_log_dir, set_history_aside
from whale.service.training.preparation import trainable
from whale.service.training.request import RunRequest
from whale.service.training.runs import Watcher, check_saving
from whale.service.training.signals import setting_on_signals

if TYPE_CHECKING:
    from whale.remote.ray.attempts import Attempt

RESTARTS = 3

_log = logging.getLogger(__name__)


def run_on_ray(address: str, request: RunRequest, watcher: Watcher) -> Run:
    destination = None if request.save is None else check_saving(request, request.save)
    log_dir = None if request.log_dir is None else check_log_dir(request.log_dir)
    request = _portable(replace(request, save=destination, log_dir=log_dir))
    places = {"logs": log_dir} if log_dir else {}
    if request.callbacks is not None:  # what they write lands where it would in a run on this machine
        places["work"] = Path.cwd()
    if request.checkpoint_dir and os.path.isdir(request.checkpoint_dir):
        folder_lock.check_free(Path(request.checkpoint_dir))  # or this run would wait for the other's nodes
    if log_dir and not (request.checkpoint_dir and any(Path(request.checkpoint_dir).glob("step-*"))):
        set_history_aside(log_dir)
    with _connected(address) as ray, setting_on_signals(watcher.stop) if request.checkpoint_dir else nullcontext():
        from whale.remote.ray.attempts import Attempt  # which imports Ray

        report("Packing the working folder")
        archive, job, progress = ray.put(_archive(request)), secrets.token_hex(4), _Progress(watcher)
        earlier = 0
        for number in range(RESTARTS + 1):
            seats, request = _seated(request, seating.live_nodes(ray.nodes()), earlier)
            earlier, attempt = len(seats), Attempt(seats, job, places)
            with attempt.reserved():
                failure = attempt.run(number, archive, _pickled(request), progress.listen, watcher.stop.is_set)
                if progress.run and destination:
                    failure = _fetch(attempt, destination, failure)
            if failure is None:
                return progress.result()
            if failure.is_final or request.checkpoint_dir is None:
                raise failure.error
            if number < RESTARTS:
                _log.warning("%s\nRestart %d of %d, from the last checkpoint.", failure.error, number + 1, RESTARTS)
            progress.causes.append(failure.error)
    kind = LostHostError if all(cause.is_interruption for cause in progress.causes) else WhaleError
    raise kind(f"The job failed {RESTARTS + 1} times. The first cause: {progress.causes[0]}")


def _fetch(attempt: Attempt, destination: Path, failure: Failure | None) -> Failure | None:
    """A model that was saved comes back even if something else then failed, such as the last checkpoint."""
    report("Fetching the model")
    if attempt.fetch(destination):
        return failure and failure._replace(is_final=True)
    return failure or Failure(LostHostError("The job lost its first host before the model had come back."))


class _Progress:
    """What the workers have reported, over all attempts."""

    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher
        self._losses: dict[int, float] = {}
        self.run: Run | None = None
        self.causes: list[WhaleError] = []

    def listen(self, rank: int, kind: str, value: Any) -> None:
        if kind == "step":
            if value.number not in self._losses:
                self._watcher.on_step(value)
            self._losses[value.number] = value.loss  # a step that is done again may draw other numbers
        elif kind == "epoch" and rank == 0:
            self._watcher.on_epoch(value)
        elif kind == "progress" and rank == 0:
            report(value)
        elif kind == "plan" and rank == 0:
            self._watcher.on_plan(plans.stored(Plan.from_dict(value)))
        elif kind == "end" and rank == 0:
            self.run = records.from_json(Run, value, "The workers' result")
            self._watcher.on_end(self.run)

    def result(self) -> Run:
        """The last attempt's result, with the losses of all."""
        assert self.run is not None
        first = self.run.resumed_at_step
        while first in self._losses:
            first -= 1
        losses = tuple(loss for number, loss in sorted(self._losses.items()) if number > first)
        return replace(self.run, resumed_at_step=first, losses=losses)


def _portable(given: RunRequest) -> RunRequest:
    """Read here what only this machine has, and refuse now what every worker would.

    What the request inherits from its plan is settled too, since the plan is dropped when nodes are lost.
    """
    request = given.resolved()
    trainable(request)
    return replace(
        request,
        model=_in_working_folder(request.model),
        data=_in_working_folder(request.data),
        validation_data=_in_working_folder(request.validation_data),
        callbacks=_in_working_folder(request.callbacks),
        cluster=given.cluster if given.is_local else request.cluster,
        checkpoint_dir=None if request.checkpoint_dir is None else Path(request.checkpoint_dir).expanduser().absolute(),
    )


def _in_working_folder(given: Any) -> Any:
    if any(kind.__module__.startswith(("keras.", "tensorflow.")) for kind in type(given).__mro__):
        raise InputError(f"A {type(given).__name__} cannot be sent to Ray's nodes. Pass a function that builds it.")
    return os.fspath(given).removeprefix(f"{Path.cwd()}/") if isinstance(given, str | os.PathLike) else given


def _seated(request: RunRequest, nodes: list[seating.Node], earlier: int) -> tuple[list[seating.Seat], RunRequest]:
    """`earlier` is the number of hosts in the last attempt, or 0."""
    if request.is_local:
        seats = seating.all_seats(nodes)[: earlier or None]
    else:
        wanted = request.devices
        seats, cluster = seating.seats_for(wanted, nodes)
        if cluster != wanted and not earlier:
            raise InputError(
                f"Ray has room for {len(seats)} of the {sum(group.count for group in wanted.groups)} nodes of "
                f"{wanted.name}. Its nodes are: {seating.describe(nodes)}. Add nodes, or leave --cluster out."
            )
        request = replace(request, cluster=cluster)
    if not seats:
        raise WhaleError(f"Ray has no node to train on. Its nodes are: {seating.describe(nodes)}. Add one.")
    if len(seats) < earlier:
        _log.warning("Only %d of the job's %d nodes are left, so it is planned again for those.", len(seats), earlier)
        request = replace(request, strategy=None, plan=None)
    return seats, request


def _archive(request: RunRequest) -> bytes:
    contents, packed = packing.survey(Path.cwd(), request.checkpoint_dir, request.log_dir), io.BytesIO()
    if isinstance(source := trainable(request), Config):
        packing.require_weights(source, contents)
    for note in contents.notes:
        _log.warning("Note: %s", note)
    packing.write(contents, packed)
    return packed.getvalue()


def _pickled(request: RunRequest) -> bytes:
    from ray import cloudpickle

    try:
        return bytes(cloudpickle.dumps(request))
    except Exception as error:
        raise InputError(
            f"The model, the data or the callbacks cannot be sent to Ray's nodes: {error}. Give a function that makes "
            "all that it uses."
        ) from None


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")
    try:
        import ray
    except ImportError:
        raise InputError('--ray needs Ray. Install Whale with its extra: pip install ".[ray]".') from None
    if ray.is_initialized():
        yield ray
        return
    _check_listens(address)
    report(f"Connecting to Ray at {address}")
    try:
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError) as error:
        raise InputError(f"Cannot connect to Ray at {address}: {str(error).rstrip('.')}. Check the address.") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _check_listens(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if address == "auto":
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (OSError, ValueError, OverflowError):
        raise InputError(
            f"No Ray cluster answers at {address}. Give the head's HOST:PORT, as `ray start --head` prints it, or auto."
        ) from None
