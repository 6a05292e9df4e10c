"""The constants that whole training runs teach, each with its prior, and how to estimate with other values of them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from unittest import mock

import numpy as np

from whale.costmodel.fitted import NUMBERS
from whale.costmodel.runtimes import RUNTIMES, STACKS

Constants = Mapping[str, float]  # by "owner.key". An owner is a runtime, a chip, a format or a kind of link

# A stack that no run teaches starts from the middle of the others.
_FACTORS = {"product_factor": (1.1, 0.15), "traffic_factor": (1.3, 0.3), "collective_factor": (1.1, 0.3)}
_NETWORK = {"reduction_factor": (1.5, 0.5)}
_HOST = _NETWORK | {"launch_s": (4e-5, 1), "update_factor": (2.5, 0.7)}
_TODAY = _FACTORS | {
    "reduction_factor": (1, 0.3),
    "cast_factor": (1, 0.7),
    "product_overlap": (0.6, 0.3),
    "ring_overlap": (0.7, 0.3),
}
_CHIP = {"sustained_factor": (1, 0.1), "attention_factor": (2.5, 0.4)}
# Each constant's prior, and its spread as a logarithm.
TIME = {
    "tensorflow": _FACTORS,
    "xla": _FACTORS | _NETWORK | {"call_s": (1e-3, 1), "update_factor": (2.5, 0.7), "gradient_overlap": (0.7, 0.5)},
    "megatron": _FACTORS
    | _HOST
    | {
        "product_factor": (1, 0.15),
        "traffic_factor": (1.1, 0.3),
        "send_factor": (1.5, 0.7),
        "accumulate_factor": (0.7, 0.5),
        "collective_launch_s": (5e-5, 1),
        "call_s": (1e-3, 1),
        "step_s": (3e-3, 1),
        "gradient_overlap": (0.2, 1),
        "tensor_overlap": (0.5, 0.7),
        "attention_factor": (0.8, 0.5),
    },
    "fsdp": _FACTORS | _HOST | {"weight_overlap": (0.7, 0.3)},
    "megatron-core": _TODAY
    | {
        "attention_factor": (1.15, 0.2),
        "accumulate_factor": (0.3, 0.7),
        "send_factor": (0.4, 0.7),
        "launch_s": (2e-5, 1),
        "collective_launch_s": (1e-4, 0.7),
        "update_factor": (2.5, 0.7),
        "tensor_overlap": (0.5, 0.5),
        "bucket_overlap": (0.7, 0.3),
        # Three models have nearly all runs with experts, so these are held closer.
        "expert_factor": (1.5, 0.35),
        "dispatch_factor": (1, 0.35),
        "routing_s": (2e-3, 0.35),
        "expert_launch_s": (5e-5, 0.35),
    },
    "torchtitan": _TODAY | {"attention_factor": (0.8, 0.4), "weight_overlap": (0.8, 0.2)},
    "any": {"batched_factor": (1.3, 0.5)},
    **dict.fromkeys(("A100", "H100"), _CHIP),
    "V100": {"sustained_factor": (1, 0.05)},  # its best kernels are already near its peak
    # They share the kernel timings of one of them, and differ in their limits on power.
    **{chip: {"sustained_factor": (1, 0.2)} for chip in ("B200", "B300", "GB200", "GB300")},
    **{name: {"factor": (1.15, 0.2)} for name in ("fp8", "mxfp8", "nvfp4")},
    "network": {"congestion": (0.05, 1)},
}
_ALLOCATOR = {"reserve_bytes": (2**30, 1), "fragmentation": (0.05, 1)}
MEMORY = {
    "megatron": _ALLOCATOR
    | {
        "float16_gradient_copies": (0.5, 0.5),
        "bfloat16_gradient_copies": (1.5, 0.5),
        "reserve_bytes": (2**29, 1),
        "gather_retention": (0.2, 1),
    },
    "megatron-core": _ALLOCATOR | {"fragmentation": (0.02, 1)},
    "torchtitan": _ALLOCATOR,
}
_ALL = {f"{owner}.{key}": prior for table in (TIME, MEMORY) for owner in table for key, prior in table[owner].items()}
NAMES = list(_ALL)
PRIORS, SPREADS = np.array(list(_ALL.values())).T
IS_MEMORY = np.array([key in MEMORY.get(owner, ()) for owner, key in (name.split(".") for name in NAMES)])

# Those that no run of a stack can teach come from its nearest relative.
_BORROWED = {
    "fsdp": ("megatron", ("call_s", "step_s")),
    "megatron-core": ("torchtitan", ("weight_overlap",)),
    "torchtitan": ("megatron-core", ("expert_factor", "routing_s", "dispatch_factor", "launch_s", "update_factor")),
}
_SECTIONS = ("runtimes", "chips", "formats", "links")


def shipped() -> dict[str, float]:
    """A new one has its prior."""
    known = {owner: numbers for section in _SECTIONS for owner, numbers in NUMBERS[section].items()}
    pairs = zip((name.split(".") for name in NAMES), PRIORS.tolist(), strict=True)
    return {f"{owner}.{key}": known.get(owner, {}).get(key, prior) for (owner, key), prior in pairs}


def as_numbers(constants: Constants) -> dict:
    """The sections of fitted.json that they change."""
    found = deepcopy({section: NUMBERS[section] for section in _SECTIONS})
    owners = {owner: numbers for section in found.values() for owner, numbers in section.items()}
    for name, value in {**shipped(), **constants}.items():
        owner, key = name.split(".")
        owners[owner][key] = value
    for owner, (relative, keys) in _BORROWED.items():
        owners[owner] |= {key: owners[relative][key] for key in keys}
    for numbers in found["runtimes"].values():  # hardly any run has other collectives of activations between nodes
        numbers["network_factor"] = numbers["collective_factor"]
    for key in _CHIP:
        own = [numbers[key] for chip, numbers in found["chips"].items() if chip != "any" and key in numbers]
        owners["any"][key] = round(float(np.median(own)), 4)
    return found


@contextmanager
def using(constants: Constants) -> Iterator[None]:
    """Estimate with these constants in place of the shipped ones."""
    numbers = as_numbers(constants)
    runtimes = {name: replace(stack, **numbers["runtimes"][name]) for name, stack in STACKS.items()}
    with mock.patch.dict(NUMBERS, numbers), mock.patch.dict(RUNTIMES, runtimes):
        yield
