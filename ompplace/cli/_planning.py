"""What `show`, `run` and `env` share: from typed options to a job."""

from __future__ import annotations

import os

from ompplace._dispatch import job_for_command
from ompplace._launch.job import Job
from ompplace._options import DECLARED, parse_options
from ompplace._topology import Topology

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from ompplace.cli._arguments import Arguments


def given_environment() -> dict[str, str]:
    """os.environ, without the LC_CTYPE that Python adds to it under the C locale."""
    environ = dict(os.environ)
    if environ.get("LC_CTYPE") in ("C.UTF-8", "C.utf8"):
        from ompplace._process import procfs

        try:
            original = procfs.environment("self")
        except OSError:
            return environ
        if "LC_CTYPE" in original:
            environ["LC_CTYPE"] = original["LC_CTYPE"]
        elif procfs.exists(os.getpid()):
            del environ["LC_CTYPE"]
    return environ


def given_options(arguments: Arguments) -> dict[str, object]:
    """The plan options by keyword, with None for those that were not typed."""
    given: dict[str, object] = {}
    for keyword, option in DECLARED.items():
        name = option.flag.removeprefix("--")
        given[keyword] = not option.default if name in arguments.flags else arguments.values.get(name)
    return given


def typed_job(
    arguments: Arguments,
    environ: Mapping[str, str],
    hold_claim: bool = False,
    report: Callable[[str], None] | None = None,
) -> Job:
    options = parse_options(given_options(arguments))
    return job_for_command(
        Topology.read(arguments.values.get("sysroot")),
        options,
        arguments.operands,
        environ,
        obeyed_engine=arguments.values.get("from"),
        substitutes="substitute" in arguments.flags,
        hold_claim=hold_claim,
        report=report,
    )
