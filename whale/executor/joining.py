"""Start this host's TensorFlow server, and wait for the other hosts."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time

import tensorflow as tf

from whale.errors import InputError, WhaleError
from whale.inputs.tf_config import Hosts
from whale.profiler import tf_cluster

HEARTBEAT_TIMEOUT_S = 15
_JOIN_TIMEOUT_S = 120
_NOTICE_EVERY_S = 10

_log = logging.getLogger(__name__)


def join(hosts: Hosts) -> None:
    if tf_cluster.has_started():
        raise InputError(
            "TF_CONFIG lists several hosts, but TensorFlow had started before Whale could join them. Pass Whale "
            "functions that build the model and the data, or call whale.use_cpu_devices(1) before anything else."
        )
    timeout_s, roll = _timeout_s(), _RollCall(hosts)
    _check_port(hosts)
    roll.start()
    try:
        tf_cluster.start(hosts.addresses, hosts.rank, timeout_s, HEARTBEAT_TIMEOUT_S)
    except tf.errors.OpError as error:
        if roll.missing:
            raise WhaleError(
                f"The job never heard from {', '.join(map(hosts.name, roll.missing))} in {timeout_s:g} s. Start the "
                "same command there, open the port, or raise WHALE_JOIN_TIMEOUT."
            ) from None
        cause = error.message.splitlines()[0].rstrip(".")
        raise WhaleError(f"The hosts could not form a job: {cause}. Start the same command on all again.") from None
    finally:
        roll.over.set()


def _timeout_s() -> float:
    given = os.environ.get("WHALE_JOIN_TIMEOUT", "").strip() or str(_JOIN_TIMEOUT_S)
    if not given.replace(".", "", 1).isdecimal() or not 0 < float(given) < 1e6:
        raise InputError(f"WHALE_JOIN_TIMEOUT is {given!r}. Give a number of seconds, such as 300.")
    return float(given)


def _check_port(hosts: Hosts) -> None:
    port = int(hosts.addresses[hosts.rank].rpartition(":")[2])
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", port))
        except OSError as error:
            raise WhaleError(
                f"Cannot listen on port {port}: {error.strerror}. End what holds it, or give TF_CONFIG another."
            ) from None


class _RollCall(threading.Thread):
    """Names the hosts whose port has never answered, which TensorFlow does not say while it waits."""

    def __init__(self, hosts: Hosts) -> None:
        super().__init__(daemon=True)
        self._hosts, self.over = hosts, threading.Event()
        self.missing = [rank for rank in range(len(hosts.addresses)) if rank != hosts.rank]

    def run(self) -> None:
        noticed = time.monotonic()
        while self.missing and not self.over.wait(0.5):
            self.missing = [rank for rank in self.missing if not self._answers(rank)]
            if self.missing and time.monotonic() > noticed + _NOTICE_EVERY_S:
                _log.warning("Waiting for %s to start.", ", ".join(map(self._hosts.name, self.missing)))
                noticed = time.monotonic()

    def _answers(self, rank: int) -> bool:
        host, _, port = self._hosts.addresses[rank].rpartition(":")
        try:
            socket.create_connection((host.strip("[]"), int(port)), timeout=1).close()
        except OSError:
            return False
        return True
