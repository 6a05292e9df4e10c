"""The hosts of one job, as Kubeflow and other schedulers list them in TF_CONFIG."""

from __future__ import annotations

import os
from dataclasses import dataclass

from whale.errors import InputError
from whale.inputs.files import parse_json

_TRAINING_JOBS = ("chief", "master", "worker")
_FORM = 'Write it as {"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'


@dataclass(frozen=True)
class Hosts:
    addresses: tuple[str, ...] = ("",)
    rank: int = 0

    def name(self, rank: int) -> str:
        return f"host {rank} ({self.addresses[rank]})"


def read_hosts() -> Hosts:
    """The chief, if there is one, is the first host. Without TF_CONFIG this host is alone."""
    text = os.environ.get("TF_CONFIG", "").strip()
    document = parse_json(text, "TF_CONFIG") if text else {}
    if not isinstance(document, dict) or not isinstance(jobs := document.get("cluster", {}), dict):
        raise InputError(f"TF_CONFIG has no table of hosts. {_FORM}")
    for job, addresses in jobs.items():
        if job not in _TRAINING_JOBS and addresses:
            raise InputError(f"TF_CONFIG lists {job} tasks, and Whale's hosts all train. Make them workers.")
        if not isinstance(addresses, list) or not all(map(_is_address, addresses)):
            raise InputError(f"TF_CONFIG's {job} is {addresses!r}, not a list of HOST:PORT. {_FORM}")
    tasks = {(job, str(index)): at for job in _TRAINING_JOBS for index, at in enumerate(jobs.get(job, ()))}
    if len(tasks) < 2:
        return Hosts()
    if len(set(tasks.values())) < len(tasks):
        raise InputError("TF_CONFIG lists an address twice. Give each task a host or a port of its own.")
    task = document.get("task")
    own = (task.get("type"), str(task.get("index", 0))) if isinstance(task, dict) else None
    if own not in list(tasks):
        raise InputError(f"TF_CONFIG's task is {task!r}, which its cluster does not list. {_FORM}")
    return Hosts(tuple(tasks.values()), list(tasks).index(own))


def _is_address(value: object) -> bool:
    host, _, port = value.rpartition(":") if isinstance(value, str) else ("", "", "")
    return bool(host) and port.isdecimal() and 0 < int(port) < 2**16
