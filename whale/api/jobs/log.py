"""A job's log in the store. One that passes the limit loses its middle, so its start and its end are always there."""

from __future__ import annotations

from collections import deque

from whale.api.jobs.terminal import Terminal
from whale.remote import limits
from whale.store import jobs

_ROW_CHARACTERS = 2**14
_NOTICE = "\n[The log is over its limit, so lines are left out here.]\n"


class Log:
    """The first quarter of the limit is the head, which stays. The rest is the tail, which drops its oldest rows."""

    def __init__(self, job_id: str) -> None:
        self._id = job_id
        self._head_limit = limits.LOG_CHARACTERS // 4
        self._tail_limit = limits.LOG_CHARACTERS - self._head_limit
        self._row_characters = max(1, min(_ROW_CHARACTERS, self._head_limit // 4))
        self._head_characters = self._tail_characters = 0
        self._head_end = self._end = 0  # the positions of the head's last row, and of the log's
        self._tail: deque[tuple[int, int]] = deque()  # each row's position and characters
        self._terminal = Terminal()
        self._stored_line = jobs.open_line(job_id)  # if there is one now, the process that drew it has died
        self._text = self._stored_line and self._stored_line + "\n"  # which is in no row yet
        self._unstored: dict[int, str] = {}
        self._dropped = range(0)  # positions that the store may still hold
        for position, characters in jobs.log_sizes(job_id).items():
            self._count(position, characters)

    def add(self, text: str) -> None:
        self._text += self._terminal.write(text)
        if len(self._text) >= self._row_characters:
            self._make_rows()

    def note(self, message: str) -> None:
        """Add a line of our own."""
        self.end_line()
        self.add(f"[{message}]\n")

    def end_line(self) -> None:
        if line := self._terminal.take_line():
            self._text += line + "\n"

    def flush(self) -> None:
        """If the store fails, everything is kept for the next call."""
        self._make_rows()
        notice = {self._dropped[-1]: _NOTICE} if self._dropped else {}
        line = self._terminal.open_line
        if notice or self._unstored or line != self._stored_line:
            jobs.write_log(self._id, notice | self._unstored, self._dropped, line)
        self._unstored, self._dropped, self._stored_line = {}, range(0), line

    def _make_rows(self) -> None:
        for start in range(0, len(self._text), self._row_characters):
            row = self._unstored[self._end + 1] = self._text[start : start + self._row_characters]
            self._count(self._end + 1, len(row))
        self._text = ""

    def _count(self, position: int, characters: int) -> None:
        self._end = position
        # The head is full once the longest row would not fit, so it ends at the same row when a job starts again.
        if self._head_characters + self._row_characters <= self._head_limit:
            self._head_end = position
            self._head_characters += characters
            return
        self._tail.append((position, characters))
        self._tail_characters += characters
        while self._tail_characters > self._tail_limit:
            oldest, size = self._tail.popleft()
            self._tail_characters -= size
            self._unstored.pop(oldest, None)
            self._dropped = range(self._head_end + 1, oldest + 1)
