"""Turn TensorFlow's errors into ours, with the first failure named first."""

from __future__ import annotations

import re
from collections.abc import Callable

import tensorflow as tf

from whale.errors import LostHostError, PeerError, WhaleError
from whale.inputs.tf_config import Hosts

_RESUME = "Start the job again; with --checkpoint-dir it resumes."
_FAILED_COPY = "Dst tensor is not initialized"  # what TensorFlow says when a copy to a GPU finds no room

Advisor = Callable[[str | None], str]  # from the name of the device that ran out, such as GPU:1, if that is known
_advisors: list[Advisor] = [lambda _: "Lower micro_batch_size, or add recompute=full."]


def advise_with(advisor: Advisor) -> None:
    """Say what to do when a device runs out of memory from now on. That takes the planner, which we cannot call."""
    _advisors[0] = advisor


def as_report(error: BaseException, rank: int) -> str:
    """What a host tells the others, in a form that `explain` finds inside TensorFlow's messages."""
    status = error.exit_status if isinstance(error, WhaleError) else 1
    cause = str(error) if isinstance(error, WhaleError) else f"{type(error).__name__}: {error}"
    return f"<whale {rank} {status}>{' '.join(cause.split())[:1500]}</whale>"


def as_assertion(message: str) -> str:
    """What an assertion in a step says, in a form that `explain` finds inside TensorFlow's messages."""
    return f"<assertion>{message.encode().hex()}</assertion>"


def failed_assertion(message: str) -> WhaleError:
    return WhaleError(f"{message}. Correct the data or the model, or remove the assertion.")


def explain(error: tf.errors.OpError, hosts: Hosts) -> WhaleError:
    return (_of_peer(error.message, hosts) if len(hosts.addresses) > 1 else None) or _of_step(error)


def _of_peer(message: str, hosts: Hosts) -> WhaleError | None:
    if reported := re.search(r"<whale (\d+) (\d)>(.*?)</whale>", message):
        failure = PeerError(f"The job failed first on {hosts.name(int(reported[1]))}: {reported[3]}")
        failure.exit_status = int(reported[2])
        return failure
    silent = re.search(r"stopped sending heartbeats\):\s*\S*task:(\d+)", message)
    if silent or "CoordinationService/Heartbeat" in message:  # the first host keeps the heartbeats
        name = hosts.name(int(silent[1]) if silent else 0)
        return LostHostError(f"The job lost {name}: it was killed, froze, or is cut off. {_RESUME}")
    if remote := re.search(r"from remote target \S*task:(\d+)", message):
        return LostHostError(f"The job lost {hosts.name(int(remote[1]))}: it ended, or is cut off. {_RESUME}")
    return None


def _of_step(error: tf.errors.OpError) -> WhaleError:
    if asserted := re.search(r"<assertion>(\w*)</assertion>", error.message):
        return failed_assertion(bytes.fromhex(asserted[1]).decode())
    lines = [line.strip() for line in error.message.splitlines()]
    first_of_several = (line.partition(": ")[2].strip() for line in lines if line.startswith("(0) "))
    only = (line for line in reversed(lines) if line and not line.startswith(("[[", "The error could be from")))
    cause = next(first_of_several, None) or next(only, "no message")
    if isinstance(error, tf.errors.ResourceExhaustedError) or _FAILED_COPY in error.message:
        device = _exhausted_device(error.message)
        return WhaleError(f"{device or 'A device'} ran out of memory. {_advisors[0](device)} TensorFlow said: {cause}")
    return WhaleError(f"A training step failed: {cause.rstrip('.')}. Check the data's values, such as labels and ids.")


def _exhausted_device(message: str) -> str | None:
    """TensorFlow's kernels, XLA and copies each name it in their own way."""
    found = re.search(r"device:([CG]PU):(\d+) (?:by allocator|in order to run)|allocator (GPU)_(\d+)_", message)
    return found and ":".join(filter(None, found.groups()))
