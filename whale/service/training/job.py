"""From a request to train, to its model, its data, its plan and its checkpoints."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whale.errors import InputError
from whale.ir.checkpoint import Manifest, Seed
from whale.ir.plan import Plan
from whale.service.progress import report
from whale.service.training import folder_lock, hosts, seeds
from whale.service.training.chooser import Chooser
from whale.service.training.preparation import batching_of, build, trainable
from whale.service.training.request import RunRequest

if TYPE_CHECKING:
    from whale.executor.checkpoints import Checkpoints
    from whale.executor.decoding import SharedBatches
    from whale.executor.fitting import FitOptions
    from whale.executor.network import Network
    from whale.executor.stream import Stream

# The fields that hosts may write differently: paths, and those whose meaning `hosts.start` and `Chooser` compare.
_MAY_DIFFER = {"model", "data", "precision", "cluster", "runtime", "strategy", "plan", "save", "log_dir"}
_ON_ALL_OR_NONE = {"checkpoint_dir": "checkpoints", "validation_data": "validation data", "callbacks": "callbacks"}


@dataclass(frozen=True)
class Job:
    network: Network
    model: Any
    batches: SharedBatches
    stream: Stream
    plan: Plan
    seed: Seed | None  # None on one host without checkpoints, which has no need to settle one
    checkpoints: Checkpoints | None
    options: FitOptions
    chooser: Chooser

    def planner(self) -> Callable[..., Plan]:
        """It gives the job's plan, and plans again only if a callback changes what is trained."""
        unused = [self.plan]
        return lambda *question: unused.pop() if unused else self.chooser(*question)


@contextmanager
def prepared(given: RunRequest, stop: threading.Event | None = None) -> Iterator[Job]:
    """Inside, the folder of checkpoints is this run's alone."""
    request = given.resolved()
    trainable(request)  # which refuses what it can before TensorFlow starts
    network, request = hosts.start(request, given.is_local)
    source = trainable(request)
    from whale.executor.checkpoints import Checkpoints
    from whale.executor.stream import Stream
    from whale.profiler.batches import Batches, Prepared

    with ExitStack() as held:
        with network.failing_together():
            _agree_on_settings(network, request)
            checkpoints = None
            if request.checkpoint_dir is not None:
                report("Looking for a checkpoint")
                folder = Path(request.checkpoint_dir).expanduser()
                if network.rank == 0:
                    held.enter_context(folder_lock.holding(folder))
                checkpoints = Checkpoints(folder, request.checkpoint_every, stop)
            stored = checkpoints.latest.manifest if checkpoints and checkpoints.latest else None
            seed, chosen = _seeds(network, request, stored)
            stream = Stream(request.steps, request.epochs, stored, request.steps_per_epoch)
            options: list[FitOptions] = []

            def before_reading(batches: Batches) -> None:
                options.append(_fit_options(request))  # before a resumed run moves the global generators on
                stream.wind(batches)

            data = Prepared(request.data, before_reading, batching_of(request, request.shuffle))
            built, batches = build(source, data, chosen)
            held.callback(batches.close)
            chooser = Chooser(network, replace(request, validation_data=None, callbacks=None), source, built)
            plan = chooser(batches.spec)
        yield Job(network, built, batches, stream, plan, seed, checkpoints, options[0], chooser)


def _agree_on_settings(network: Network, request: RunRequest) -> None:
    fields = {name: value for name, value in vars(request).items() if name not in {*_MAY_DIFFER, *_ON_ALL_OR_NONE}}
    uses = {f"use of {words}": getattr(request, name) is None for name, words in _ON_ALL_OR_NONE.items()}
    hosts.agree(network, {f"setting {name}": value for name, value in fields.items()} | uses)


def _fit_options(request: RunRequest) -> FitOptions:
    from whale.executor.fitting import FitOptions, open_callbacks
    from whale.profiler.keras_data import open_data

    validation = None
    if request.validation_data is not None:
        validation = open_data(request.validation_data, batching_of(request, shuffles=False), "validation data")
        if validation.is_endless and request.validation_steps is None:
            raise InputError("The validation data repeats for ever. Pass --validation-steps.")
    callbacks = [] if request.callbacks is None else open_callbacks(request.callbacks)
    return FitOptions(callbacks, validation, request.validation_steps, request.steps_per_epoch)


def _seeds(network: Network, request: RunRequest, stored: Manifest | None) -> tuple[Seed | None, int | None]:
    """Return the job's seed, and the one that is left for `build` to set."""
    if request.checkpoint_dir is None and network.size == 1:
        return None, request.seed
    seed, is_set = seeds.settle(network, request.seed, stored)
    if seed.is_drawn:
        seeds.apply(seed)
        return seed, None
    must_restart = request.checkpoint_dir is not None  # a resumption must start from the same state
    return seed, seed.value if must_restart or not is_set else None
