"""Build the model that a request is to train, and open its data."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from whale.inputs.models import Buildable, Config
from whale.ir.plan import Plan
from whale.service.progress import report
from whale.service.requests import ModelRequest, PlanRequest
from whale.service.sources import source_to_run

if TYPE_CHECKING:
    from whale.executor.decoding import SharedBatches
    from whale.profiler.keras_data import Batching


def trainable(request: ModelRequest) -> Buildable:
    """Ask again once the hosts have joined, since their devices decide a config's precision."""
    return source_to_run(request)


def batching_of(request: PlanRequest, shuffles: bool) -> Batching:
    """Of a resolved request. Arrays come in batches of its size, or else of its plan's."""
    from whale.profiler.keras_data import DEFAULT_BATCH_SIZE, Batching

    choice = request.choice
    return Batching(request.batch_size, shuffles, choice.batch_size if isinstance(choice, Plan) else DEFAULT_BATCH_SIZE)


def built_model(source: Buildable, spec: Any, trains: bool = True) -> Any:
    from whale.profiler.models import load_model

    report("Building the model")
    return load_model(source, spec, trains=trains)


def build(source: Buildable, data: Any, seed: int | None) -> tuple[Any, SharedBatches]:
    """Keep the order of a plain Keras script: the seed, the model, the data. Only a config needs the data first."""
    from whale.executor.decoding import SharedBatches
    from whale.profiler.models import set_seed
    from whale.profiler.overrides import refuse_own_loop

    def read(model: Any = None) -> SharedBatches:
        report("Reading the first batch")
        return SharedBatches(data, model)

    batches = None
    if isinstance(source, Config):
        set_seed(seed)
        batches = read()
    set_seed(seed)
    built = built_model(source, batches and batches.spec)
    refuse_own_loop(built)
    return built, batches or read(built)
