"""The TensorFlow device for each device of a plan."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from whale.errors import InputError
from whale.ir.cluster import Cluster
from whale.ir.instructions import HOST

HOST_DEVICE = "/device:CPU:0"
OFFLOAD = -2  # the number of the device that holds offloaded shards


def local_devices(cluster: Cluster, used: Sequence[int]) -> dict[int, str]:
    kinds = {cluster.group_of(device).device.kind for device in used}
    if len(kinds) > 1:
        raise InputError(f"The plan mixes CPUs and GPUs of {cluster.name}. Describe only one kind in the cluster.")
    kind = kinds.pop().upper()
    found, needed = len(tf.config.list_logical_devices(kind)), max(used) + 1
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
    # A spare CPU device, where there is one, keeps offloaded shards apart from those of a plan's CPU device 0.
    offload = f"/device:CPU:{len(tf.config.list_logical_devices('CPU')) - 1}"
    return {HOST: HOST_DEVICE, OFFLOAD: offload, **{device: f"/device:{kind}:{device}" for device in used}}
