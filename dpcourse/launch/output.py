"""Ranks' prints, shown as they happen: labelled, whole lines, and never a flood."""

from __future__ import annotations

import codecs
import re
import time
from collections import deque
from typing import TextIO

BURST = 1000  # lines that one stream of one rank may print at once
RATE = 10  # lines a second by which that allowance grows back
_RESUME = 50  # the allowance at which a silenced stream is heard again
_LINE = 200  # characters that count as one line
_LONGEST_LINE = 20_000
WATCHDOG = "Watchdog caught collective operation timeout"  # NCCL's, before it aborts the rank
_CHATTER = re.compile(r"\[Gloo\] Rank \d+ is connected to \d+ peer ranks")


class Screen:
    """The caller's stdout or stderr. Its last line may be a live one, such as a progress bar."""

    def __init__(self, file: TextIO | None) -> None:
        self._file = file
        self._live = ""

    def add(self, lines: list[str]) -> None:
        if lines:
            erase = f"\r{' ' * len(self._live)}\r" if self._live else ""
            self._live = ""
            self._write(erase + "".join(f"{line}\n" for line in lines))

    def show_live(self, text: str) -> None:
        if text and text != self._live:
            self._write(f"\r{text.ljust(len(self._live))}")
            self._live = text

    def _write(self, text: str) -> None:
        if self._file is None:
            return
        try:
            self._file.write(text)
        except UnicodeEncodeError as error:
            self._file.write(text.encode(error.encoding, "backslashreplace").decode(error.encoding))
        self._file.flush()


class Stream:
    """One rank's stdout or stderr."""

    def __init__(self, rank: int, screen: Screen, *, capped: bool) -> None:
        self.screen = screen
        self.recent: deque[str] = deque(maxlen=5)
        self._label = f"[rank {rank}] "
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._unfinished = ""
        self._capped = capped
        self._allowance, self._counted_at = float(BURST), time.monotonic()
        self._hidden = 0
        self._watchdog: str | None = None

    @property
    def last_words(self) -> str:
        """The last few lines. The watchdog's is kept too: a long backtrace comes after it."""
        earlier = [self._watchdog] if self._watchdog and self._watchdog not in self.recent else []
        return "\n".join(line[:500] for line in (*earlier, *self.recent))

    @property
    def live(self) -> str:
        """The line that is still being written, as a terminal would show it."""
        text = _visible(self._unfinished)
        return self._label + text[-_LINE:] if text else ""

    def feed(self, data: bytes) -> None:
        *lines, rest = (self._unfinished + self._decoder.decode(data)).split("\n")
        self._unfinished = _visible(rest) + "\r" * rest.endswith("\r")
        if len(self._unfinished) > _LONGEST_LINE:
            lines.append(self._unfinished)
            self._unfinished = ""
        self._show([_visible(line) for line in lines if not _CHATTER.match(line)])

    def close(self) -> None:
        if self._unfinished:
            self.feed(b"\n")
        if self._hidden:  # how it ended is usually what matters
            last = [line[:_LINE] for line in self.recent][-self._hidden :]
            self._hidden -= len(last)
            self.screen.add([self._label + line for line in (*self._admit_to_hiding(), *last)])

    def _show(self, lines: list[str]) -> None:
        self.recent.extend(lines)
        self._watchdog = self._watchdog or next((line for line in lines if WATCHDOG in line), None)
        now = time.monotonic()
        self._allowance = min(BURST, self._allowance + RATE * (now - self._counted_at))
        self._counted_at = now
        shown = self._admit_to_hiding() if self._allowance >= _RESUME else []
        for index, line in enumerate(lines):
            if self._capped and (self._hidden or self._allowance < 1):
                self._hidden += len(lines) - index
                break
            self._allowance -= 1 + len(line) // _LINE
            shown.append(line)
        self.screen.add([self._label + line for line in shown])

    def _admit_to_hiding(self) -> list[str]:
        hidden, self._hidden = self._hidden, 0
        return [f"… {hidden} lines not shown (DPCOURSE_ALL_OUTPUT=1 shows all)"] if hidden else []


def _visible(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]
