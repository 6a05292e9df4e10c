"""The TensorFlow device for each device of a plan."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from whale.errors import InputError
from whale.executor.network import Network, host_of
from whale.ir.cluster import Cluster
from whale.ir.instructions import HOST

HOST_DEVICE = "/device:CPU:0"  # in a job of several hosts, each has its own copy of what is here


def device_names(cluster: Cluster, used: Sequence[int], network: Network) -> dict[int, str]:
    """One host takes all of a cluster's devices. Several hosts take a node each, in order."""
    kinds = {cluster.group_of(device).device.kind for device in used}
    if len(kinds) > 1:
        raise InputError(f"The plan mixes CPUs and GPUs of {cluster.name}. Describe only one kind in the cluster.")
    kind = kinds.pop().upper()
    firsts = sorted(set(map(cluster.node_of, range(cluster.size)))) if network.size > 1 else [0]
    if len(firsts) != network.size:
        raise InputError(
            f"The job has {network.size} hosts, and {cluster.name} has {len(firsts)} nodes. Describe one node for each "
            "host, in their order, or leave --cluster out."
        )
    hosts = {first: rank for rank, first in enumerate(firsts)}
    nodes = {device: cluster.node_of(device) if network.size > 1 else 0 for device in used}
    own = [device - first for device, first in nodes.items() if hosts[first] == network.rank]
    _check_present(cluster, kind, max(own, default=-1) + 1, network)
    names = {d: network.device(hosts[first], f"/device:{kind}:{d - first}") for d, first in nodes.items()}
    return {HOST: HOST_DEVICE, **names}


def _count(kind: str, host: int | None) -> int:
    return sum(host in (None, host_of(device.name)) for device in tf.config.list_logical_devices(kind))


def _check_present(cluster: Cluster, kind: str, needed: int, network: Network) -> None:
    found = _count(kind, network.rank if network.size > 1 else None)
    if found < needed and kind == "GPU":
        raise InputError(
            f"The plan needs {needed} GPUs of {cluster.name}, and TensorFlow sees {found} on this machine. Install "
            "whale-planner[gpu] and use --cluster local, or try the plan's strategy on CPUs with --cluster local:N."
        )
    if found < needed:
        raise InputError(
            f"The plan needs {needed} CPU devices, but TensorFlow had already started with {found}. Pass Whale a "
            f"function that builds the model, or call whale.use_cpu_devices({needed}) before any other TensorFlow work."
        )


def offload_device(device: str) -> str:
    """A spare CPU device of the same host, where there is one, keeps offloaded shards apart from CPU device 0."""
    return f"{device.partition('/device:')[0]}/device:CPU:{_count('CPU', host_of(device)) - 1}"
