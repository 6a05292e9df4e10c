"""The runtimes that Whale knows, and files that describe others."""

from __future__ import annotations

import difflib
import os
from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, ValidationInfo, create_model

from whale.costmodel.fitted import NUMBERS
from whale.errors import InputError
from whale.inputs.documents import Document, Name, Number
from whale.inputs.files import parse_json, read_text
from whale.inputs.units import parse_size, parse_time
from whale.inputs.yaml_text import parse_yaml
from whale.ir import records
from whale.ir.cluster import Cluster
from whale.ir.plan import Plan
from whale.ir.runtime import Runtime

RuntimeSpec = str | os.PathLike[str] | Mapping[str, object]

# What each stack is known to do, to which its fitted numbers are added. FSDP's allocator is assumed.
STACKS = {
    "tensorflow": Runtime("tensorflow"),
    "xla": Runtime("xla", "compiler"),
    "megatron": Runtime(
        "megatron",
        "library",
        weight_bits=16,
        collective_bits=16,
        gathers_routed=True,
        expert_factor=3.5,  # assumed: without fused kernels, 1.6 times the traffic that megatron-core's runs show
        run_ahead=0.5,
        spare_temporaries=1.0,
    ),
    "fsdp": Runtime(
        "fsdp", "library", fused_loss=True, collective_bits=16, reserve_bytes=2**29, headroom=0.03, fragmentation=0.05
    ),
    "megatron-core": Runtime(
        "megatron-core",
        "library",
        stack="megatron-core",
        fused_loss=True,
        weight_bits=16,
        collective_bits=16,
        run_ahead=0.9,
        narrows_gradients=True,
        dispatches_once=True,
        gathers_routed=True,
        tuned_attention=True,
        gradient_overlap=0.0,
        headroom=0.02,
    ),
    "torchtitan": Runtime(
        "torchtitan",
        "library",
        stack="torchtitan",
        selective="ops",
        collective_bits=16,
        keeps_gathered=True,
        run_ahead=0.9,
        headroom=0.03,
    ),
}
RUNTIMES = {name: replace(runtime, **NUMBERS["runtimes"].get(name, {})) for name, runtime in STACKS.items()}
EXECUTED = ("tensorflow", "xla")  # by Whale's own executor


def runtime_of(cluster: Cluster, jit_compile: bool | None = None) -> Runtime:
    """The cluster's runtime, or else the one that `whale run` would use: like Keras, XLA on GPUs only."""
    if cluster.runtime:
        return cluster.runtime
    on_gpus = all(group.device.kind == "gpu" for group in cluster.groups)
    return RUNTIMES["xla" if (on_gpus if jit_compile is None else jit_compile) else "tensorflow"]


def runtime_of_plan(plan: Plan) -> Runtime | None:
    """A known runtime gets today's numbers, and not those that the plan was made with."""
    known, then = RUNTIMES.get(plan.runtime or ""), plan.cluster.runtime
    if known and then and known.narrows_gradients:
        return replace(known, narrows_gradients=then.narrows_gradients)
    return known or then


def for_search(cluster: Cluster) -> Cluster:
    """A search counts on gradients in bfloat16 only where the user allows those."""
    runtime = runtime_of(cluster)
    narrows = runtime.narrows_gradients and runtime.allows_narrow_gradients
    return replace(cluster, runtime=replace(runtime, narrows_gradients=narrows))


def require_executable(plan: Plan) -> None:
    if plan.runtime not in (None, *EXECUTED):
        raise InputError(
            f"The plan was made for the {plan.runtime} runtime, and Whale trains with {' or '.join(EXECUTED)}, which "
            "need other memory and time. Plan again without --runtime, or run the plan's strategy in that stack."
        )
    if plan.attention == "flash":
        raise InputError(
            "The plan counts on flash attention, which Keras does not have on TensorFlow. Plan again without "
            "--attention flash."
        )


def load_runtime(spec: RuntimeSpec) -> Runtime:
    """Read a name, a YAML or JSON file, or such a file's content."""
    if isinstance(spec, Mapping):
        return _from_content(spec, "The runtime")
    if not isinstance(spec, str | os.PathLike):
        raise InputError(f"{spec!r} is not a runtime. Give one of {', '.join(RUNTIMES)}, or a file.")
    if not is_file(spec):
        return named_runtime(str(spec))
    where, text = f"The runtime file {spec}", read_text(spec, "runtime file")
    return _from_content((parse_json if text.lstrip().startswith("{") else parse_yaml)(text, where), where)


def is_file(spec: str | os.PathLike[str]) -> bool:
    if not isinstance(spec, str):
        return True
    looks_so = "/" in spec or spec.lower().endswith((".yaml", ".yml", ".json")) or os.path.isfile(spec)
    return looks_so and spec.strip().lower() not in RUNTIMES


def named_runtime(name: str) -> Runtime:
    key = name.strip().lower()
    if key not in RUNTIMES:
        guess = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(key[:50], RUNTIMES, n=1))
        raise InputError(
            f"Unknown runtime {name[:200]!r}.{guess} Give one of {', '.join(RUNTIMES)}, or describe another in a file."
        )
    return RUNTIMES[key]


class _Header(Document):
    base: Name = "tensorflow"
    synonyms: ClassVar = {"runtime": "base", "like": "base"}


def _without_unit(value: object, info: ValidationInfo) -> object:
    key = str(info.field_name)
    if isinstance(value, str) and value.strip()[-1:].isalpha() and key.endswith(("_s", "_bytes")):
        return parse_time(value, key) if key.endswith("_s") else parse_size(value, key)
    return value


# A runtime file may give any field of Runtime, which then checks the choices and the ranges.
_TYPES = {"str": Name, "float": Annotated[Number, BeforeValidator(_without_unit)]}
_FIELDS: dict[str, Any] = {field.name: (_TYPES.get(str(field.type), object), None) for field in fields(Runtime)}
_File = create_model("_File", __base__=_Header, **_FIELDS)


def _from_content(content: object, where: str) -> Runtime:
    with records.naming(where):
        given = {key: value for key, value in _File.model_validate(content) if value is not None}
        base = given.pop("base").lower()
        if base not in RUNTIMES:
            raise InputError(f"base is {base!r}: write one of {', '.join(RUNTIMES)}.")
        name = given.setdefault("name", f"custom {base}")
        if name.lower() in RUNTIMES or len(name) > 100:
            raise InputError("name: give the runtime a short name of its own. `base` names the one it starts from.")
    return records.from_json(Runtime, asdict(RUNTIMES[base]) | given, where)
