"""Read the log of a training run of Megatron-LM or torchtitan."""

from __future__ import annotations

import re

from whale.errors import InputError
from whale.inputs.logs import megatron, titan
from whale.inputs.logs.run import LoggedRun
from whale.ir.records import naming

__all__ = ["LoggedRun", "read_log"]

_COLOUR = re.compile(r"\x1b?\[\d{1,2}(?:;\d{1,3}){0,4}m")


def read_log(text: str, file: str) -> LoggedRun:
    text = _COLOUR.sub("", text).replace("\N{NO-BREAK SPACE}", " ")
    with naming(f"The log {file}"):
        for stack in (megatron, titan):
            if stack.SIGNS.search(text):
                run: LoggedRun = stack.read(text)
                return run
        raise InputError(
            "it has neither the arguments nor the step times of Megatron-LM or torchtitan. Give all that the job "
            "printed."
        )
