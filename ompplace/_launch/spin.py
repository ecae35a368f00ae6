"""How a worker's idle threads wait, as --spin or its variable asks."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._launch.preloads import Preloads
from ompplace._options import DECLARED

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator, Mapping


def requested_spin(option: str | None, users: Mapping[str, str]) -> str | None:
    convert = DECLARED["spin"].convert
    if option or not convert or not users.get(protocol.SPIN, "").strip():
        return option
    return str(convert(protocol.SPIN, users[protocol.SPIN]))


def standing_against(spin: str | None, users: Mapping[str, str]) -> list[str]:
    """The user's variables that keep a runtime from doing as `spin` asks."""
    if spin not in (protocol.SPIN_AUTO, protocol.SPIN_NEVER):
        return []
    agreeing = ("", "0", "passive") if spin == protocol.SPIN_NEVER else ("",)
    return [
        name for name in protocol.WAITING_VARIABLES if users.get(name, "").strip().lower() not in agreeing
    ]


def spin_shortfalls(option: str | None, users: Mapping[str, str], preloads: Preloads) -> Iterator[str]:
    if own := standing_against(option, users):
        yield f"your {' and '.join(own)} stands; for --spin {option} to have its effect, unset it"
    elif option == protocol.SPIN_AUTO and not preloads.paths:
        yield f"{preloads.choice.reason}, so its teams cannot give way; --spin never makes them sleep at once"


def variables_to_sleep(users: Mapping[str, str]) -> dict[str, str]:
    """For `never`. A runtime puts the user's spin count or blocktime before this policy."""
    policies = (protocol.OMP_WAIT_POLICY, f"{protocol.OMP_WAIT_POLICY}_ALL", protocol.KMP_LIBRARY)
    given = {} if any(map(users.get, policies)) else {protocol.OMP_WAIT_POLICY: "passive"}
    if not users.get(protocol.OPENBLAS_THREAD_TIMEOUT):
        given[protocol.OPENBLAS_THREAD_TIMEOUT] = protocol.OPENBLAS_SHORTEST_TIMEOUT
    return given
