"""Start one job as several processes on loopback, as a scheduler would on several hosts."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = "tests/hosts/script.py"
WHALE = ["-m", "whale", "run", f"{SCRIPT}:model", "--data", f"{SCRIPT}:data"]


def free_addresses(count):
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{probe.getsockname()[1]}" for probe in probes]


def until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.1)


def _heed_ctrl_c():
    """A shell's background job, as the tests may be, ignores it and hands that down."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


class Job:
    """`commands` has Python's arguments for each host, or None for a host that never starts."""

    def __init__(self, folder, *commands, env=()):
        self.addresses, self._folder, self.processes = free_addresses(len(commands)), folder, []
        for rank, command in enumerate(commands):
            # Kubeflow's form, in which the first host is a chief.
            cluster = {"chief": self.addresses[:1], "worker": self.addresses[1:]}
            task = {"type": "worker" if rank else "chief", "index": max(rank - 1, 0)}
            own = {
                "TF_CONFIG": json.dumps({"cluster": cluster, "task": task}),
                "RANK": str(rank),
                "PYTHONPATH": str(ROOT),
            }
            if command is not None:
                with (folder / f"{rank}.out").open("w") as out, (folder / f"{rank}.err").open("w") as err:
                    environment = os.environ | own | {"MARKS": str(folder), **dict(env)}
                    line = [sys.executable, *map(str, command)]
                    self.processes.append(
                        subprocess.Popen(
                            line, cwd=ROOT, env=environment, stdout=out, stderr=err, preexec_fn=_heed_ctrl_c
                        )
                    )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.processes:
            process.kill()
            process.wait()

    def wait(self, seconds=600):
        return [process.wait(seconds) for process in self.processes]

    def output(self, rank=0):
        return (self._folder / f"{rank}.out").read_text()

    def errors(self, rank=0):
        return (self._folder / f"{rank}.err").read_text()

    def succeeds(self):
        statuses = self.wait()
        assert not any(statuses), "\n".join(self.errors(rank)[-3000:] for rank, status in enumerate(statuses) if status)
        return self.output()
