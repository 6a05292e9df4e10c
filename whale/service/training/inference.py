"""Evaluate a model, or predict with it, on the devices of a plan."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from whale.errors import InputError, WhaleError
from whale.inputs.models import Config
from whale.ir.plan import Plan
from whale.ir.results import Evaluation, Prediction
from whale.service.progress import report
from whale.service.training import hosts, seeds
from whale.service.training.chooser import Chooser
from whale.service.training.destinations import check_writable
from whale.service.training.preparation import batching_of, built_model, trainable
from whale.service.training.request import InferenceRequest

if TYPE_CHECKING:
    from whale.executor.parallel_model import ParallelModel
    from whale.profiler.keras_data import Source

_MAY_DIFFER = {"model", "data", "precision", "cluster", "runtime", "strategy", "plan"}
_MAY_DIFFER |= {"weights", "checkpoint_dir", "output"}


def evaluate(request: InferenceRequest) -> Evaluation:
    with _opened(request) as (model, data):
        from whale.executor import evaluation

        if not model.compiled:
            raise InputError(f"{model.name} has no loss to evaluate. Call model.compile before you return or save it.")
        metrics = evaluation.evaluate(model, data, request.steps, report)
    assert model.plan is not None
    return Evaluation(model.plan, metrics)


def predict(request: InferenceRequest) -> Prediction:
    output = None if request.output is None else Path(request.output).expanduser().absolute()
    if output and output.suffix not in (".npy", ".npz"):
        raise InputError(f"Cannot save to {request.output}. End the name with .npy, or with .npz for several outputs.")
    if output and hosts.is_first():
        check_writable(output)
    with _opened(request) as (model, data):
        from whale.executor import evaluation

        predictions = evaluation.predict(model, data, request.steps, report, output)
    assert model.plan is not None
    arrays = evaluation.by_name(model, predictions) if output else {}
    if output and hosts.is_first():
        _write(arrays, output)
    return Prediction(model.plan, predictions, {name: values.shape for name, values in arrays.items()})


@contextmanager
def _opened(given: InferenceRequest) -> Iterator[tuple[ParallelModel, Source]]:
    request = given.resolved()
    trainable(request)  # which refuses what it can before TensorFlow starts
    _check_paths(request)
    network, request = hosts.start(request, given.is_local)
    source = trainable(request)
    from whale.executor.parallel_model import ParallelModel
    from whale.profiler.batches import check_batch_size, first_spec
    from whale.profiler.keras_data import open_data
    from whale.profiler.models import set_seed
    from whale.profiler.user_code import blaming

    with network.failing_together():
        settings = {f"setting {n}": value for n, value in vars(request).items() if n not in _MAY_DIFFER}
        uses = {"use of saved weights": request.weights is None, "use of a checkpoint": request.checkpoint_dir is None}
        hosts.agree(network, settings | uses)
        if request.seed is None and network.size > 1:
            seeds.share(network)
        set_seed(request.seed)
        load_weights = _loader(request)
        built = None if isinstance(source, Config) else built_model(source, None, trains=False)
        report("Opening the data")
        batching = batching_of(request, shuffles=False)
        data = open_data(request.data, batching)
        if data.is_endless and request.steps is None:
            raise InputError("The data repeats for ever. Pass --steps.")
        if built is None:  # a config takes its inputs from the data
            with blaming("Reading the dataset failed", "Check that you can iterate over it"):
                spec = first_spec(data.peek(), data, batching)
            built = built_model(source, spec, trains=False)
        chooser, has_planned = Chooser(network, request, source, built), False

        def choose(spec: Any, *purpose: Any) -> Plan:
            """Planning builds a model that makes its weights at its first batch."""
            nonlocal has_planned
            check_batch_size(spec, data, batching)
            plan = chooser(spec, *purpose)
            if not has_planned:
                load_weights(built)
            has_planned = True
            return plan

        yield ParallelModel.of(built, choose), data


def _check_paths(request: InferenceRequest) -> None:
    if request.weights is not None and not Path(request.weights).expanduser().is_file():
        raise InputError(f"There is no file {request.weights}. Give a .weights.h5 or .keras file.")


def _loader(request: InferenceRequest) -> Callable[[Any], None]:
    from whale.executor import evaluation
    from whale.executor.checkpoints import newest_in

    if request.checkpoint_dir is not None:
        return newest_in(Path(request.checkpoint_dir).expanduser()).lend_weights
    if request.weights is not None:
        path = Path(request.weights).expanduser().absolute()
        return lambda model: evaluation.load_weights(model, path)
    return lambda _: None


def _write(arrays: dict[str, np.ndarray], path: Path) -> None:
    """Whole, or not at all."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".whale-") as folder:
            draft = Path(folder, path.name)
            if path.suffix == ".npy":
                np.save(draft, next(iter(arrays.values())))
            else:
                np.savez(draft, allow_pickle=False, **arrays)
            draft.replace(path)
    except OSError as error:
        raise WhaleError(f"Cannot save to {path}: {error.strerror or error}. Choose another place.") from None
