"""From a request to train, to its model, its data, its plan and its checkpoints."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whale.ir.checkpoint import Manifest, Seed
from whale.ir.plan import Plan
from whale.service.progress import report
from whale.service.training import folder_lock, hosts, seeds
from whale.service.training.chooser import Chooser
from whale.service.training.preparation import build, trainable
from whale.service.training.request import RunRequest

if TYPE_CHECKING:
    from whale.executor.checkpoints import Checkpoints
    from whale.executor.decoding import SharedBatches
    from whale.executor.network import Network
    from whale.executor.stream import Stream

# The fields that hosts may write differently: paths, and those whose meaning `hosts.start` and `Chooser` compare.
_MAY_DIFFER = {"model", "data", "precision", "cluster", "runtime", "strategy", "plan", "save", "checkpoint_dir"}


@dataclass(frozen=True)
class Job:
    network: Network
    model: Any
    batches: SharedBatches
    stream: Stream
    plan: Plan
    seed: Seed | None  # None on one host without checkpoints, which has no need to settle one
    checkpoints: Checkpoints | None


@contextmanager
def prepared(given: RunRequest, stop: threading.Event | None = None) -> Iterator[Job]:
    """Inside, the folder of checkpoints is this run's alone."""
    request = given.resolved()
    source = trainable(request)
    network, request = hosts.start(request, given.is_local)
    from whale.executor.checkpoints import Checkpoints
    from whale.executor.stream import Stream
    from whale.profiler.batches import Prepared

    with ExitStack() as held:
        with network.failing_together():
            settings = {f"setting {name}": value for name, value in vars(request).items() if name not in _MAY_DIFFER}
            hosts.agree(network, settings | {"use of checkpoints": request.checkpoint_dir is None})
            checkpoints = None
            if request.checkpoint_dir is not None:
                report("Looking for a checkpoint")
                folder = Path(request.checkpoint_dir).expanduser()
                if network.rank == 0:
                    held.enter_context(folder_lock.holding(folder))
                checkpoints = Checkpoints(folder, request.checkpoint_every, stop)
            stored = checkpoints.latest.manifest if checkpoints and checkpoints.latest else None
            seed, chosen = _seeds(network, request, stored)
            stream = Stream(request.steps, request.epochs, stored)
            built, batches = build(source, Prepared(request.data, stream.wind), chosen)
            held.callback(batches.close)
            plan = Chooser(network, request, source, built)(batches.spec)
        yield Job(network, built, batches, stream, plan, seed, checkpoints)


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
