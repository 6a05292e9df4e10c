"""A request's model, with the precision and the attention that it has by default."""

from __future__ import annotations

from dataclasses import replace

from whale.errors import InputError
from whale.inputs.configs import read_architecture
from whale.inputs.models import Buildable, Config, StoredProfile, classify
from whale.inputs.precision import read_precision, refuse_to_run
from whale.ir.cluster import Cluster
from whale.ir.profile import Profile
from whale.service.requests import ModelRequest, PlanRequest

_MODERN_STACKS = ("megatron-core", "torchtitan")


def source_of(request: ModelRequest, devices: Cluster | None = None) -> Buildable | Profile | StoredProfile:
    """`devices` stands in for the cluster of a request that has none."""
    source = classify(request.model, request.precision, request.lora)
    if not isinstance(source, Config) or request.precision:
        return source
    if isinstance(request, PlanRequest) and request.plan is not None:  # a plan that names no precision is in float32
        return source
    return replace(source, precision=_default_precision(source, _cluster(request) or devices))


def source_to_run(request: ModelRequest) -> Buildable:
    """The model that Whale itself is to run. Until the request's devices are known, a config is in float32."""
    refuse_to_run(request.precision and read_precision(request.precision))
    source = source_of(request) if _cluster(request) else classify(request.model, request.precision, request.lora)
    if isinstance(source, Profile | StoredProfile):
        raise InputError("A profile has no weights to train. Name the model itself, and its plan with --plan.")
    return source


def has_modern_runtime(request: ModelRequest) -> bool:
    """Such a stack trains in 16 bits and with flash attention, unless it is told otherwise."""
    return _is_modern(_cluster(request))


def _cluster(request: ModelRequest) -> Cluster | None:
    return request.cluster if isinstance(request, PlanRequest) and isinstance(request.cluster, Cluster) else None


def _is_modern(cluster: Cluster | None) -> bool:
    return bool(cluster and cluster.runtime and cluster.runtime.stack in _MODERN_STACKS)


def _default_precision(source: Config, cluster: Cluster | None) -> str:
    """The config's own, where the devices have it. Never float16 for a model from bfloat16, which may overflow."""
    devices = [group.device for group in cluster.groups] if cluster else []
    has_bfloat16 = all(device.bfloat16_flops_per_s for device in devices)
    if _is_modern(cluster):
        return "mixed_bfloat16" if has_bfloat16 else "mixed_float16"
    dtype = read_architecture(source.source).dtype
    if dtype == "float32" or any(device.kind != "gpu" for device in devices):
        return "float32"
    return f"mixed_{dtype}" if dtype == "float16" or has_bfloat16 else "float32"
