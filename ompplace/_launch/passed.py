"""Carries a launch's options in a variable, for a vLLM that may start anywhere below it."""

from __future__ import annotations

from ompplace import _protocol as protocol
from ompplace._options import Options, parse_options

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

_CHOSEN = "chosen"  # The options chose the command's CPUs, so its ranks use all of them.


def options_facts(given: Mapping[str, object], has_chosen_cpus: bool) -> dict[str, str]:
    words = [_CHOSEN] * has_chosen_cpus
    words += [f"{name}={value}".replace("%", "%25").replace(";", "%3B") for name, value in given.items()]
    return {protocol.OPTIONS: ";".join(words)} if words else {}


def passed_options(environ: Mapping[str, str]) -> tuple[Options, bool]:
    """The options, and whether they chose the CPUs."""
    words = [
        word.replace("%3B", ";").replace("%25", "%") for word in environ.get(protocol.OPTIONS, "").split(";")
    ]
    given = {name: value for name, _, value in (word.partition("=") for word in words) if name}
    has_chosen_cpus = given.pop(_CHOSEN, None) is not None
    return parse_options(given), has_chosen_cpus
