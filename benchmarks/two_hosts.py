"""Whale against MultiWorkerMirroredStrategy and one core, on two one-core hosts with a shaped link between them.

    sudo python benchmarks/two_hosts.py [--rates 200mbit 1gbit unlimited] [--workloads encoder wide_head]

The hosts are network namespaces, so this needs root, iproute2 and two idle cores. All contenders use one allocator,
take turns, and are compared by their median steps.
"""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

CORES = sorted(os.sched_getaffinity(0))[:2]
HOSTS = [f"whale-{os.getpid()}-{rank}" for rank in range(2)]
ADDRESSES = ["10.213.0.1", "10.213.0.2"]
# Beside dp=2, so that a wrong choice shows at any rate.
RIVALS = {"encoder": "pp=2,micro_batch_size=4,schedule=eager_zero_bubble", "wide_head": "tp=2"}
CONTENDER = str(Path(__file__).with_name("contender.py"))


def shell(line: str) -> None:
    subprocess.run(line.split(), check=True)


@contextmanager
def two_hosts() -> Iterator[None]:
    with ExitStack() as stack:
        for host in HOSTS:
            shell(f"ip netns add {host}")
            stack.callback(shell, f"ip netns delete {host}")
        shell(f"ip link add wire netns {HOSTS[0]} type veth peer name wire netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            for line in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                shell(f"ip -n {host} {line}")
        yield


def shape(rate: str) -> None:
    queue = "pfifo limit 10000" if rate == "unlimited" else f"tbf rate {rate} burst 128kb latency 50ms"
    for host in HOSTS:
        shell(f"tc -n {host} qdisc replace dev wire root {queue}")


def start(rank: int, arguments: list[str], port: int | None, **options: object) -> subprocess.Popen:
    environment = os.environ | {"TF_CPU_ALLOCATOR_USE_BFC": "true", "TF_CPP_MIN_LOG_LEVEL": "3"}
    if port:
        tasks = {"worker": [f"{address}:{port}" for address in ADDRESSES]}
        environment["TF_CONFIG"] = json.dumps({"cluster": tasks, "task": {"type": "worker", "index": rank}})
    line = ["ip", "netns", "exec", HOSTS[rank], "taskset", "-c", str(CORES[rank]), sys.executable, *arguments]
    return subprocess.Popen(line, env=environment, text=True, **options)


class Team:
    """The processes of one kind of contender. They wait for orders, and take no time meanwhile."""

    def __init__(self, kind: str, hosts: int, port: int | None = None) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.processes = [start(rank, [CONTENDER, kind], port, **pipes) for rank in range(hosts)]

    def ask(self, *order: object) -> dict:
        for process in self.processes:
            print(json.dumps(order), file=process.stdin, flush=True)
        return [json.loads(process.stdout.readline()) for process in self.processes][0]  # noqa: RUF015

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.wait()


def calibrate(folder: str) -> None:
    arguments = ["-m", "whale", "calibrate", "-o", f"{folder}/cluster.yaml"]
    processes = [start(rank, arguments, 2220, stdout=subprocess.DEVNULL) for rank in range(2)]
    if any([process.wait() for process in processes]):  # noqa: C419
        sys.exit("whale calibrate failed.")


def compare(contenders: dict[str, tuple[Team, str]], workload: str, rounds: int, steps: int) -> None:
    plans = {name: team.ask("prepare", workload, variant) for name, (team, variant) in contenders.items()}
    times = defaultdict(list)
    for _ in range(rounds):
        for name, (team, variant) in contenders.items():
            times[name] += team.ask("time", workload, variant, steps)["seconds"]
    medians = {name: statistics.median(found) for name, found in times.items()}
    for name, seconds in medians.items():
        line = f"  {name:<16}{seconds:>8.3f}s"
        line += "".join(f"{medians[other] / seconds:>10.2f}x" for other in ("MultiWorker", "one core"))
        if plan := plans[name]:
            line += f"{plan['predicted']:>10.3f}s{plan['predicted'] / seconds - 1:>+7.0%}  {plan['strategy']}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rates", nargs="+", default=["200mbit", "1gbit", "unlimited"])
    parser.add_argument("--workloads", nargs="+", default=["encoder", "wide_head"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=2, help="in each round")
    parser.add_argument("--uncalibrated", action="store_true")
    given = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the namespaces are removed
    with tempfile.TemporaryDirectory() as home, two_hosts(), ExitStack() as stack:
        os.environ["WHALE_HOME"] = home
        if not given.uncalibrated:
            calibrate(home)
        teams = Team("alone", 1), Team("mirrored", 2, 2221), Team("whale", 1), Team("whale", 2, 2222)
        alone, mirrored, whale_alone, whale = teams
        for team in teams:
            stack.callback(team.close)
        contenders = {
            "one core": (alone, ""),
            "one core, XLA": (alone, "xla"),
            "MultiWorker": (mirrored, ""),
            "Whale, one core": (whale_alone, "dp=1"),
            "Whale, dp=2": (whale, "dp=2"),
            "Whale's choice": (whale, ""),
        }
        for rate in given.rates:
            shape(rate)
            for workload in given.workloads:
                print(f"{f'{workload}, {rate}':<22} step  over MWMS  one core  predicted  error", flush=True)
                rival = {"Whale, a rival": (whale, RIVALS[workload])}
                compare(contenders | rival, workload, given.rounds, given.steps)


if __name__ == "__main__":
    main()
