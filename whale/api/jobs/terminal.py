"""Turn what a job prints into the plain lines that a terminal would show."""

from __future__ import annotations

import re

_LONGEST_LINE = 2**14  # characters; what comes before them can no longer be drawn over
_CONTROL = re.compile(
    r"\x1b\[(?P<parameters>[0-?]{0,64})[ -/]?(?P<command>[@-~])"  # colours, erasing and moves
    r"|\x1b\][^\x07\x1b\n]{0,2048}(?:\x07|\x1b\\)"  # titles and links
    r"|\x1b[ -/]?[0-~]"
    r"|\x08+|[\x00-\x07\x0a-\x1f\x7f]"
)
_CUT_OFF = re.compile(r"\x1b(?:\[[0-?]{0,64}[ -/]?|\][^\x07\x1b\n]{0,2048}\x1b?|[ -/])?\Z")


class Terminal:
    """It has one line, which a progress bar can draw again and again. A line that has ended never changes."""

    def __init__(self) -> None:
        self._line, self._column = "", 0
        self._held = ""  # the start of a control sequence

    @property
    def open_line(self) -> str:
        return self._line

    def write(self, text: str) -> str:
        """Return the lines that this text has ended."""
        text, self._held = self._held + text, ""
        if cut_off := _CUT_OFF.search(text):
            text, self._held = text[: cut_off.start()], cut_off[0]
        ended, start = [], 0
        for control in _CONTROL.finditer(text):
            self._draw(text[start : control.start()])
            start = control.end()
            if control[0] == "\n":
                ended += [self.take_line(), "\n"]
            else:
                self._obey(control)
        self._draw(text[start:])
        if len(self._line) > _LONGEST_LINE:
            ended.append(self.take_line())
        return "".join(ended)

    def take_line(self) -> str:
        line, self._line, self._column = self._line, "", 0
        return line

    def _draw(self, text: str) -> None:
        if text:
            end = self._column + len(text)
            self._line = self._line[: self._column].ljust(self._column) + text + self._line[end:]
            self._column = end

    def _obey(self, control: re.Match[str]) -> None:
        command, parameters = control["command"], control["parameters"] or ""
        count = int(parameters) if parameters.isdecimal() else 0
        if control[0] == "\r":
            self._move_to(0)
        elif control[0].startswith("\b"):
            self._move_to(self._column - len(control[0]))
        elif command == "C":
            self._move_to(self._column + max(count, 1))
        elif command == "D":
            self._move_to(self._column - max(count, 1))
        elif command == "G":
            self._move_to(count - 1)
        elif command == "K" and count == 0:
            self._line = self._line[: self._column]
        elif command == "K" and count == 1:
            self._line = " " * (self._column + 1) + self._line[self._column + 1 :]
        elif command == "K":
            self._line = ""

    def _move_to(self, column: int) -> None:
        self._column = max(0, min(column, _LONGEST_LINE))
