"""How a worker's idle threads wait, as --spin or its variable asks."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._options import DECLARED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping


def requested_spin(option: str | None, users: Mapping[str, str]) -> str | None:
    convert = DECLARED["spin"].convert
    if option or not convert or not users.get(protocol.SPIN, "").strip():
        return option
    return str(convert(protocol.SPIN, users[protocol.SPIN]))


def waiting_in(users: Mapping[str, str]) -> list[str]:
    return [name for name in protocol.WAITING_VARIABLES if users.get(name)]


def variables_to_sleep(users: Mapping[str, str]) -> dict[str, str]:
    """For `never`. Any of the user's own variables stands, for every runtime."""
    given = {} if waiting_in(users) else {protocol.OMP_WAIT_POLICY: "passive"}
    if not users.get(protocol.OPENBLAS_THREAD_TIMEOUT):
        given[protocol.OPENBLAS_THREAD_TIMEOUT] = protocol.OPENBLAS_SHORTEST_TIMEOUT
    return given
