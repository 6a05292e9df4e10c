"""Whale planner: a cost model, a parallelism planner and an executor for unchanged Keras models.

Names load on first use, so that importing Whale starts neither TensorFlow nor the database.
"""

from __future__ import annotations

from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from whale.errors import DivergedError, InputError, NoFitError, StoppedError, WhaleError

if TYPE_CHECKING:
    from whale.interface.adapters import save_adapters
    from whale.interface.planning import calibrate, compare, estimate, plan, profile, recipe
    from whale.interface.training import evaluate, parallelize, predict, run, use_cpu_devices, verify
    from whale.ir.plan import Plan
    from whale.ir.profile import Profile
    from whale.ir.results import Run, Verification
    from whale.profiler.pins import replicate, split, stage
    from whale.service.launch.calibration import Calibration
    from whale.service.launch.recipes import Recipe

__all__ = [
    "Calibration",
    "DivergedError",
    "InputError",
    "NoFitError",
    "Plan",
    "Profile",
    "Recipe",
    "Run",
    "StoppedError",
    "Verification",
    "WhaleError",
    "calibrate",
    "compare",
    "estimate",
    "evaluate",
    "parallelize",
    "plan",
    "predict",
    "profile",
    "recipe",
    "replicate",
    "run",
    "save_adapters",
    "split",
    "stage",
    "use_cpu_devices",
    "verify",
]

_MODULES = {
    "whale.ir.plan": ("Plan",),
    "whale.ir.profile": ("Profile",),
    "whale.ir.results": ("Run", "Verification"),
    "whale.profiler.pins": ("replicate", "split", "stage"),
    "whale.interface.adapters": ("save_adapters",),
    "whale.interface.planning": ("calibrate", "compare", "estimate", "plan", "profile", "recipe"),
    "whale.service.launch.calibration": ("Calibration",),
    "whale.service.launch.recipes": ("Recipe",),
    "whale.interface.training": ("evaluate", "parallelize", "predict", "run", "use_cpu_devices", "verify"),
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return metadata.version("whale-planner")
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module 'whale' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
