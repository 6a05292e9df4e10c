"""The training loop, and saving its result."""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras

from whale.errors import InputError, WhaleError
from whale.executor.devices import local_devices
from whale.executor.trainer import Trainer
from whale.ir.binding import bind
from whale.ir.graph import Graph
from whale.ir.plan import Plan
from whale.ir.program import Assignment
from whale.ir.results import DeviceReport, Run
from whale.ir.structure import Structure
from whale.profiler.batches import Batches, tensors_of


class StepReport(NamedTuple):
    number: int
    total: int | None
    loss: float
    seconds: float
    samples: int
    is_warm: bool  # its shape has been run before


def devices_for(plan: Plan) -> dict[int, str]:
    return local_devices(plan.cluster, [device for stage in plan.stages for device in stage.devices])


def make_trainer(model: keras.Model, plan: Plan) -> Trainer:
    def bound(graph: Graph) -> tuple[Structure, Assignment]:
        structure = Structure(graph.with_local_statistics() if plan.local_batch_norm else graph)
        return structure, bind(plan, structure)

    return Trainer(model, bound, devices_for(plan))


def stream(batches: Batches, steps: int | None, epochs: int | None) -> tuple[Iterator[Any], int | None]:
    """Return the batches to train on, and their number if it is known. `steps` runs on through as many epochs."""
    if steps is None and batches.is_endless:
        raise InputError("The dataset repeats for ever, so it has no epochs. Pass --steps.")
    count = steps or (batches.count and batches.count * (epochs or 1))

    def epoch(number: int) -> Iterator[Any]:
        found = batches.epoch()
        if (first := next(found, None)) is None:
            raise InputError(f"The dataset is empty in epoch {number + 1}. Return one that can be read again.")
        return itertools.chain([first], found)

    numbers: Iterable[int] = itertools.count() if steps else range(epochs or 1)
    return itertools.islice(itertools.chain.from_iterable(map(epoch, numbers)), steps), count


def train(
    trainer: Trainer,
    plan: Plan,
    batches: Iterable[Any],
    count: int | None,
    progress: Callable[[str], None],
    on_step: Callable[[StepReport], None] | None = None,
) -> Run:
    losses: list[float] = []
    cold: list[float] = []
    warm: list[float] = []
    for number, batch in enumerate(batches, 1):
        is_warm = trainer.is_compiled(batch)
        if not is_warm:
            progress("Rewriting the graph for the plan")
            trainer.step_for(batch)
        started = time.perf_counter()
        losses.append(trainer.train(batch))
        seconds = time.perf_counter() - started
        (warm if is_warm else cold).append(seconds)
        if on_step:
            on_step(StepReport(number, count, losses[-1], seconds, int(tensors_of(batch)[0].shape[0]), is_warm))
        progress(f"Step {number}{f' of {count}' if count else ''}: loss {losses[-1]:.4f}")
    weights, state = trainer.held_bytes()
    names = devices_for(plan)
    first_stages: dict[int, int] = {}
    for number, stage in enumerate(plan.stages):
        first_stages |= {device: first_stages.get(device, number) for device in stage.devices}
    reports = tuple(
        DeviceReport(device, names[device], number, weights[names[device]], state[names[device]])
        for device, number in first_stages.items()
    )
    return Run(plan, tuple(losses), statistics.median(warm or cold), reports)


def save(model: keras.Model, path: Path) -> None:
    """Write the file whole or not at all."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".whale-") as folder:
            written = Path(folder, path.name)
            (model.save if path.suffix == ".keras" else model.save_weights)(str(written))
            written.replace(path)
    except OSError as error:
        raise WhaleError(f"Cannot save to {path}: {error}. Free some space, or choose another place.") from None
    except (NotImplementedError, TypeError, ValueError) as error:
        fallback = path.with_suffix(".weights.h5")
        if path.suffix != ".keras":
            raise
        save(model, fallback)
        cause = " ".join(str(error).split())[:200]
        raise WhaleError(f"Keras cannot save the model's config ({cause}). Its weights are in {fallback}.") from None
