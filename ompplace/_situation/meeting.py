"""Where a launcher's ranks on one host hear from each other: abstract Unix sockets, which leave nothing."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from zlib import crc32

from ompplace._errors import PlanError

_POLL = 0.01
_LOOK_AROUND = 0.5


def _door() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = memoryview(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
    return credentials[1] == os.geteuid()


class Meeting:
    """Whoever comes first collects a text from each rank, and hands them all round."""

    def __init__(self, job: str, rank: int, size: int, text: str, seconds: float) -> None:
        self.address = f"\0ompplace/{os.getuid()}/{crc32(ascii(job).encode()):08x}"
        self.rank, self.size, self.text = rank, size, text
        self.deadline = time.monotonic() + seconds

    @property
    def _left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def attend(self, absent: Callable[[], dict[int, str]]) -> list[str] | None:
        """None if not all come in time. `absent` gives the texts of ranks that have gone on without."""
        while self._left:
            with _door() as door:
                try:
                    door.bind(self.address)
                except OSError:
                    answer = self._visit(door)
                else:
                    answer = self._host(door, absent)
            if answer:
                return self._texts(answer)
            time.sleep(_POLL)  # The host is not listening yet, or gave up; this rank still has time.
        return None

    def drop_in(self, is_expected: Callable[[], bool], seconds: float) -> list[str] | None:
        """For a rank that needs no meeting itself, but may be waited for."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            with _door() as door:
                if answer := self._visit(door):
                    return self._texts(answer)
            if not is_expected():
                break
            time.sleep(_POLL)
        return None

    def _texts(self, answer: str) -> list[str] | None:
        if answer.startswith("!"):
            raise PlanError(
                f"two processes are both local rank {answer[1:]}; give each its own --rank and -n"
            )
        texts = answer.split("|")
        return texts if len(texts) == self.size else None

    def _visit(self, door: socket.socket) -> str:
        door.settimeout(self._left + _POLL)
        try:
            door.connect(self.address)
            if not _is_own_user(door):
                return ""
            door.send(f"{self.rank} {self.text}".encode())
            return door.recv(1 << 20).decode()
        except OSError:
            return ""

    def _host(self, door: socket.socket, absent: Callable[[], dict[int, str]]) -> str:
        texts, answer = {self.rank: self.text}, ""
        excused: dict[int, str] = {}
        door.listen(self.size)
        with ExitStack() as stack:
            guests = []
            try:
                while len(excused | texts) < self.size and not answer:
                    if not self._left:
                        return ""
                    door.settimeout(min(_LOOK_AROUND, self._left + _POLL))
                    try:
                        guest = stack.enter_context(door.accept()[0])
                    except TimeoutError:
                        excused |= absent()
                        continue
                    if _is_own_user(guest):
                        guests.append(guest)
                        guest.settimeout(self._left + _POLL)
                        rank, _, text = guest.recv(1 << 20).decode().partition(" ")
                        answer = f"!{rank}" if int(rank) in texts else ""
                        texts[int(rank)] = text
                answer = answer or "|".join((excused | texts)[rank] for rank in range(self.size))
                for guest in guests:
                    guest.send(answer.encode())
            except (OSError, KeyError, ValueError):
                pass
        return answer
