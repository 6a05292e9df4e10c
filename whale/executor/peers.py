"""What one host may ask of another at any time, whatever that one is doing: a shard's values, or who saves a file."""

from __future__ import annotations

import atexit
import gc
import itertools
import json
import math
import sys
import threading
import time
import traceback
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from whale.errors import WhaleError
from whale.executor.network import Network
from whale.profiler import tf_calls

_CHUNK_BYTES = 16 << 20
_POLL_S = 0.01
_FIRST_HOST_S = 10  # for the first host to start on a file that another host was told to save
_UNCLAIMED, _PASSED, _WRITING, _WRITTEN = b"unclaimed", b"passed", b"writing", b"written"


@cache
def peers_of(network: Network) -> Peers:
    return Peers(network)


class Peers:
    def __init__(self, network: Network) -> None:
        self._network = network
        self.steps_done = 0  # a host that is still in a step would give a shard's old values
        self._keys = itertools.count()
        self._offered: dict[int, Mapping[int, tf.Variable]] = {}
        self._unused: set[int] = set()
        self._saves = Counter[tuple[int, str]]()
        self._files: dict[str, bytes] = {}
        self._claiming = threading.Lock()
        self._connection = cache(lambda host: tf_calls.connect(network.hosts.addresses[host], host))
        self._answer_function = self._answer
        self._stays = False
        if network.size > 1:
            tf_calls.answer_with(self._answer_function)

    def new_key(self, owner: object) -> int:
        """A number for a variable's shards, which is the same on all hosts because all ask in one order."""
        key = next(self._keys)
        if self._network.size > 1:
            weakref.finalize(owner, self._unused.add, key)
        return key

    def offer(self, key: int, shards: Mapping[int, tf.Variable]) -> None:
        """Keep this host's shards, by rank, for the others to read, even if its program lets go of the model."""
        if self._network.size > 1:
            self._offered[key] = shards

    def withdraw(self, key: int) -> None:
        self._offered.pop(key, None)

    def free_unused(self) -> None:
        """With all hosts, free the shards of models that none of them has any more."""
        if self._network.size > 1:
            gc.collect()
            found = self._network.gather("freeing of shards", list(self._unused))
            for key in set.intersection(*map(set, found)):
                self._unused.remove(key)
                self.withdraw(key)

    def stay_until_all_end(self) -> None:
        """Keep this process at its exit for as long as another host might read its shards."""
        if self._network.size > 1 and not self._stays:
            self._stays = True
            atexit.register(self._meet_at_exit)

    def _meet_at_exit(self) -> None:
        if hasattr(sys, "last_value"):  # which Python sets when an exception ends the program
            # Its frames hold the data's iterator. A thread that reads ahead while Python ends can hang or abort it.
            traceback.clear_frames(sys.last_traceback)
            gc.collect()
            return
        with suppress(WhaleError):
            self._network.meet("end of the program")

    def read(self, host: int, key: int, rank: int, shape: Sequence[int], dtype: tf.DType) -> np.ndarray:
        """Copy one of another host's shards."""
        flat, count = np.empty(math.prod(shape), dtype.as_numpy_dtype), _CHUNK_BYTES // dtype.size
        for start in range(0, flat.size, count):
            while not (data := self._ask(host, "shard", self.steps_done, key, rank, start, start + count)):
                time.sleep(_POLL_S)
            flat[start : start + count] = np.frombuffer(data, flat.dtype)
        return flat.reshape(shape)

    def _shard(self, steps_done: int, key: int, rank: int, start: int, stop: int) -> bytes:
        if self.steps_done < steps_done or key not in self._offered:
            return b""
        shard = self._offered[key][rank]
        with tf.device(shard.device):
            return bytes(tf.reshape(shard, [-1])[start:stop].numpy().tobytes())

    def save_once(self, path: str, write: Callable[[], None]) -> None:
        """If all hosts save a file, the first writes it and the others wait. Any host may also save one alone."""
        meetings, is_first = self._network.meetings, self._network.rank == 0
        self._saves[meetings, path] += 1
        file = json.dumps([meetings, path, self._saves[meetings, path]])
        deadline = time.monotonic() + _FIRST_HOST_S
        while not is_first and self._ask(0, "look", file, meetings) == _UNCLAIMED and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        while (state := self._ask(0, "claim", file)) == _WRITING:
            time.sleep(_POLL_S)
        if is_first or state == _UNCLAIMED:
            with self._network.failing_together():
                write()
            self._ask(0, "finish", file)

    def _look(self, file: str, meetings: int) -> bytes:
        return self._files.get(file, _PASSED if self._network.meetings > meetings else _UNCLAIMED)

    def _claim(self, file: str) -> bytes:
        with self._claiming:
            state = self._files.get(file, _UNCLAIMED)
            self._files.setdefault(file, _WRITING)
        return state

    def _finish(self, file: str) -> bytes:
        self._files[file] = _WRITTEN
        return _WRITTEN

    def _ask(self, host: int, *question: object) -> bytes:
        with self._network.failing_together():
            answer = self._answer if host == self._network.rank else self._connection(host)
            return answer(json.dumps(question).encode())

    def _answer(self, question: bytes) -> bytes:
        kind, *arguments = json.loads(question)
        answers: dict[str, Any] = {
            "shard": self._shard,
            "look": self._look,
            "claim": self._claim,
            "finish": self._finish,
        }
        with self._network.failing_together():  # so that nobody waits for a host whose step has failed
            return answers[kind](*arguments)
