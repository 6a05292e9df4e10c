"""A launch as shell text: a command for each node, and a script for sbatch. Users' text is always quoted."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from whale.service.launch.job import Launch

_TORCH_PORT, _TENSORFLOW_PORT = 29500, 2222
_SPARE_MINUTES = 30  # to start, compile and save


class Variable(str):
    """An argument that the user has yet to give, and that the shell takes from the variable of this name."""


@dataclass(frozen=True)
class Nodes:
    count: int
    devices: int  # in each
    has_gpus: bool


def command(launch: Launch, nodes: Nodes) -> str:
    """To run on every node."""
    if launch.program[0] == "whale":
        start = []
    elif nodes.count == 1:
        start = [f"torchrun --standalone --nproc-per-node {nodes.devices}"]
    else:
        start = [
            f'torchrun --nnodes {nodes.count} --nproc-per-node {nodes.devices} --node-rank "${{NODE_RANK:?}}"',
            f'--master-addr "${{MASTER_ADDR:?}}" --master-port {_TORCH_PORT}',
        ]
    return "\n".join([*_setting_up(launch), _joined([*start, *_lines(launch)])]) + "\n"


def slurm(launch: Launch, nodes: Nodes, name: str, about: str, longest_s: float | None) -> str:
    """The script's own arguments go to the trainer, after ours."""
    # sbatch reads its lines by rules of its own, so the name keeps only what is plain there.
    options = [f"job-name={re.sub(r'[^A-Za-z0-9._-]+', '_', name)[:100] or 'whale'}", f"nodes={nodes.count}"]
    options += ["ntasks-per-node=1", *([f"gpus-per-node={nodes.devices}"] if nodes.has_gpus else []), "exclusive"]
    if longest_s is not None:
        hours, minutes = divmod(ceil(longest_s / 60) + _SPARE_MINUTES, 60)
        options.append(f"time={hours // 24}-{hours % 24:02}:{minutes:02}:00")
    lines = ["#!/bin/bash", *(f"#SBATCH --{option}" for option in (*options, "output=%x-%j.log"))]
    lines += [f"# {''.join(filter(str.isprintable, about))}", "set -euo pipefail", "", *_setting_up(launch)]
    hosts = 'scontrol show hostnames "$SLURM_JOB_NODELIST"'
    if launch.program[0] != "whale":
        lines.append(f"MASTER_ADDR=$({hosts} | sed -n 1p)")
        start = [
            f"srun --kill-on-bad-exit torchrun --nnodes {nodes.count} --nproc-per-node {nodes.devices}",
            f'--rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$MASTER_ADDR:{_TORCH_PORT}"',
        ]
    elif nodes.count == 1:
        start = ["srun"]
    else:
        lines += [
            f"""WORKERS=$({hosts} | sed 's/.*/"&:{_TENSORFLOW_PORT}"/' | paste -sd, -)""",
            r"""export TF_CONFIG='{"cluster": {"worker": ['"$WORKERS"']}, "task": {"type": "worker", "index": @}}'""",
        ]
        start = ["""srun --kill-on-bad-exit bash -c 'TF_CONFIG=${TF_CONFIG/@/$SLURM_PROCID} exec "$@"' --"""]
    return "\n".join([*lines, _joined([*start, *_lines(launch), '"$@"'])]) + "\n"


def _setting_up(launch: Launch) -> list[str]:
    lines = [f"cat > {shlex.quote(path)} <<'END'\n{text}END" for path, text in launch.files.items()]
    return lines + [f"export {name}={shlex.quote(value)}" for name, value in launch.env.items()]


def _lines(launch: Launch) -> list[str]:
    """The program, and then each flag with its value."""
    lines = [" ".join(launch.program)]
    for word in launch.argv:
        if isinstance(word, Variable):
            lines[-1] += f' "${{{word}:?}}"'
        elif word.startswith("--"):
            lines.append(shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    return lines


def _joined(lines: Sequence[str]) -> str:
    return " \\\n  ".join(lines)
