"""How a launcher's ranks on one host exchange texts: by an abstract Unix socket, which leaves no file."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from zlib import crc32

from ompplace._errors import PlanError

_POLL = 0.01
_ACCEPT_TIMEOUT = 0.5


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _is_own_user(connection: socket.socket) -> bool:
    credentials = memoryview(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)).cast("I")
    return credentials[1] == os.geteuid()


class Rendezvous:
    """The first rank to bind the socket is the server. It collects the texts, and sends all to each."""

    def __init__(self, job: str, rank: int, size: int, text: str, seconds: float) -> None:
        self.address = f"\0ompplace/{os.getuid()}/{crc32(ascii(job).encode()):08x}"
        self.rank, self.size, self.text = rank, size, text
        self.deadline = time.monotonic() + seconds

    @property
    def _seconds_left(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def exchange(self, absent: Callable[[], dict[int, str]]) -> list[str] | None:
        """None if not all connect in time. `absent` gives the texts of ranks that have gone on without."""
        while self._seconds_left:
            with _new_socket() as endpoint:
                try:
                    endpoint.bind(self.address)
                except OSError:
                    answer = self._ask_server(endpoint)
                else:
                    answer = self._serve(endpoint, absent)
            if answer:
                return self._texts(answer)
            time.sleep(_POLL)  # The server is not listening yet, or gave up; this rank still has time.
        return None

    def offer(self, is_expected: Callable[[], bool], seconds: float) -> list[str] | None:
        """For a rank that needs no texts itself, but may be waited for."""
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            with _new_socket() as endpoint:
                if answer := self._ask_server(endpoint):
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

    def _ask_server(self, endpoint: socket.socket) -> str:
        endpoint.settimeout(self._seconds_left + _POLL)
        try:
            endpoint.connect(self.address)
            if not _is_own_user(endpoint):
                return ""
            endpoint.send(f"{self.rank} {self.text}".encode())
            return endpoint.recv(1 << 20).decode()
        except OSError:
            return ""

    def _serve(self, endpoint: socket.socket, absent: Callable[[], dict[int, str]]) -> str:
        texts, answer = {self.rank: self.text}, ""
        of_absent: dict[int, str] = {}
        endpoint.listen(self.size)
        with ExitStack() as stack:
            clients = []
            try:
                while len(of_absent | texts) < self.size and not answer:
                    if not self._seconds_left:
                        return ""
                    endpoint.settimeout(min(_ACCEPT_TIMEOUT, self._seconds_left + _POLL))
                    try:
                        client = stack.enter_context(endpoint.accept()[0])
                    except TimeoutError:
                        of_absent |= absent()
                        continue
                    if _is_own_user(client):
                        clients.append(client)
                        client.settimeout(self._seconds_left + _POLL)
                        rank, _, text = client.recv(1 << 20).decode().partition(" ")
                        answer = f"!{rank}" if int(rank) in texts else ""
                        texts[int(rank)] = text
                answer = answer or "|".join((of_absent | texts)[rank] for rank in range(self.size))
                for client in clients:
                    client.send(answer.encode())
            except (OSError, KeyError, ValueError):
                pass
        return answer
