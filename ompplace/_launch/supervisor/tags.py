"""Passes the workers' output on in whole lines, each with its rank in front."""

from __future__ import annotations

import os
import select
import threading
from collections.abc import Callable

_LONGEST_LINE = 16 << 20  # beyond this a line is broken, so that memory stays bounded


class _Stream:
    def __init__(self, rank: int, target: int) -> None:
        self.prefix, self.target = b"[%d] " % rank, target
        self.pending = bytearray()

    def pass_on(self, data: bytes) -> None:
        """Empty `data` ends the stream."""
        self.pending += data
        if (not data and self.pending) or (len(self.pending) > _LONGEST_LINE and b"\n" not in data):
            self.pending += b"\n"
        elif b"\n" not in data:
            return
        lines, _, self.pending = self.pending.rpartition(b"\n")
        out = memoryview(self.prefix + lines.replace(b"\n", b"\n" + self.prefix) + b"\n")
        while out:
            try:
                out = out[os.write(self.target, out) :]
            except BlockingIOError:
                select.select([], [self.target], [])


class Tagger:
    """It has a thread of its own, so that a stalled reader cannot keep signals from the workers."""

    def __init__(self) -> None:
        self.streams: dict[int, _Stream] = {}
        self.finished = False

    def pipes(self, rank: int) -> list[int]:
        """The descriptors for a worker's stdout and stderr."""
        ends = []
        for target in (1, 2):
            source, end = os.pipe()
            self.streams[source] = _Stream(rank, target)
            ends.append(end)
        return ends

    def start(self, on_end: Callable[[], object]) -> None:
        threading.Thread(target=self._pump, args=(on_end,), daemon=True).start()

    def _pump(self, on_end: Callable[[], object]) -> None:
        poller = select.poll()
        for source in self.streams:
            poller.register(source, select.POLLIN)
        while self.streams:
            for source, _ in poller.poll():
                data = os.read(source, 1 << 16)
                try:
                    self.streams[source].pass_on(data)
                except OSError:
                    data = b""  # The reader has gone. Closing tells the worker, as a plain pipe would.
                if not data:
                    poller.unregister(source)
                    os.close(source)
                    del self.streams[source]
        self.finished = True
        on_end()
