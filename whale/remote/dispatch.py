"""Train where a request says: in this process, or on Ray."""

from __future__ import annotations

from whale.errors import InputError
from whale.ir.results import Run
from whale.service.training import runs
from whale.service.training.request import RunRequest


def train(request: RunRequest, watcher: runs.Watcher, keeps_model: bool = False) -> Run:
    """With `keeps_model`, a run in this process returns its trained model."""
    if request.checkpoint_every and request.checkpoint_dir is None:
        raise InputError("--checkpoint-every has nowhere to write. Add --checkpoint-dir.")
    if request.ray is None:
        return runs.execute(request, watcher, keeps_model)
    from whale.remote.ray.driver import run_on_ray

    return run_on_ray(request.ray, request, watcher)
