"""Passes the workers' output on in whole lines, each with its rank in front.

A line that is redrawn with carriage returns, as a progress bar's is, is passed on as it comes.
"""

from __future__ import annotations

import os
import re
import select
import threading
from collections.abc import Callable

_LONGEST_LINE = 16 << 20  # beyond this a line is broken, so that memory stays bounded
_LINE_START = re.compile(rb"(?<=\n)(?=[^\r])|(?<=\n)(?=\r\n)|(?<=\r)(?=[^\r\n])")
_NAMES = {1: "output", 2: "error output"}


class _Screen:
    """Where output ends up. `writer` is the stream that has left a line unfinished there."""

    writer: _Stream | None = None


class _Stream:
    def __init__(self, rank: int, target: int, screen: _Screen) -> None:
        self.prefix, self.target, self.screen = b"[%d] " % rank, target, screen
        self.pending = bytearray()
        self.last = b"\n"  # the last byte that was passed on

    def pass_on(self, data: bytes) -> None:
        """Empty `data` ends the stream."""
        is_unfinished = self.pending or self.screen.writer is self
        if (not data and is_unfinished) or (len(self.pending) > _LONGEST_LINE and b"\n" not in data):
            data += b"\n"
        lines, newline, rest = data.rpartition(b"\n")
        is_redrawn = b"\r" in rest or (not newline and self.last != b"\n")
        ready, rest = (data, b"") if is_redrawn else (lines + newline, rest)
        if ready:
            self._write(bytes(self.pending + ready))
            self.pending.clear()
        self.pending += rest

    def _write(self, text: bytes) -> None:
        screen, before, start = self.screen, self.last, b""
        self.last = text[-1:]
        if screen.writer is not self:
            if before != b"\n":  # Another stream has ended this one's line.
                text, before = text.removeprefix(b"\r\n").removeprefix(b"\n"), b"\n"
            draws_over = text[:1] == b"\r" and text[1:2] != b"\n"  # as several bars would without us
            start = b"\n" if screen.writer and not draws_over else b""
        if not text:
            return
        screen.writer = None if self.last == b"\n" else self
        if before == self.last == b"\n" and b"\r" not in text:  # far quicker
            tagged = self.prefix + text[:-1].replace(b"\n", b"\n" + self.prefix) + b"\n"
        else:
            tagged = _LINE_START.sub(self.prefix, before + text)[1:]
        out = memoryview(start + tagged)
        while out:
            try:
                out = out[os.write(self.target, out) :]
            except BlockingIOError:
                select.select([], [self.target], [])


class Tagger:
    """It has a thread of its own, so that a stalled reader cannot keep signals from the workers."""

    def __init__(self) -> None:
        self.streams: dict[int, _Stream] = {}
        self.failures: list[tuple[str, int]] = []  # what could not be written, with the error's number
        self.finished = False
        self._screens = {1: _Screen()}
        self._screens[2] = self._screens[1] if os.path.sameopenfile(1, 2) else _Screen()

    def pipe(self, rank: int, target: int) -> int:
        """The descriptor to give a worker in place of `target`."""
        source, end = os.pipe()
        self.streams[source] = _Stream(rank, target, self._screens[target])
        return end

    def start(self, on_change: Callable[[], object]) -> None:
        self._thread = threading.Thread(target=self._pump, args=(on_change,), daemon=True)
        self._thread.start()

    def join(self) -> None:
        self._thread.join()

    def _pump(self, on_change: Callable[[], object]) -> None:
        poller, failed = select.poll(), set()
        for source in self.streams:
            poller.register(source, select.POLLIN)
        while self.streams:
            for source, _ in poller.poll():
                stream, data = self.streams[source], os.read(source, 1 << 16)
                try:
                    stream.pass_on(data)
                except OSError as error:
                    data = b""  # Closing tells the worker, as a plain pipe would.
                    if stream.target not in failed:
                        failed.add(stream.target)
                        self.failures.append((_NAMES[stream.target], error.errno or 0))
                        on_change()
                if not data:
                    poller.unregister(source)
                    os.close(source)
                    del self.streams[source]
        self.finished = True
        on_change()
