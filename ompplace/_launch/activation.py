"""The variables that put plain `run` in force for all that a shell or a service starts, and take it out."""

from collections.abc import Iterable, Mapping
from urllib.parse import parse_qsl, urlencode

from ompplace import _protocol as protocol
from ompplace._errors import Error
from ompplace._launch.environment import Changes, changed, users_variables
from ompplace._launch.job import make_job
from ompplace._launch.library_copy import lasting_preload
from ompplace._launch.prepare import ordinary_launch
from ompplace._machine.cgroup import limit_files
from ompplace._options import Options
from ompplace._runtime.program import this_interpreter
from ompplace._topology import Topology
from ompplace._tree import Folder

_BOOT_ID = "proc/sys/kernel/random/boot_id"
_FNV_PRIME = 0x100000001B3


def activation(environ: Mapping[str, str], is_for_shell: bool) -> tuple[Changes, list[str]]:
    """What to change in `environ`, and warnings. Below `ompplace run` its plan stands instead."""
    undoing = deactivation(environ)
    base = changed(environ, undoing)
    if protocol.role_in(base):
        return {}, []
    # A launcher's or a scheduler's variables are about one job, and a shell may start many.
    job = make_job(Topology.read(), Options(), {})._replace(id="")
    launch = ordinary_launch(job, this_interpreter(base), base, "")
    if not launch.is_plain or not launch.preloads.paths:
        cause = next(iter(launch.warnings), launch.preloads.choice.reason)
        raise Error(f"cannot activate here: {cause}; put `ompplace run --` in front of each command")
    (library,) = launch.preloads.paths
    launch = launch._replace(
        preloads=launch.preloads._replace(
            paths=(lasting_preload(library, base) if is_for_shell else library,)
        ),
        # A count in a library's own variable could not be withdrawn on another machine.
        counts=launch.counts._replace(is_rationed=False, quota_of_worker=None),
        facts={
            **launch.facts,
            protocol.HOST_FILES_FIELD: _with_hash([_BOOT_ID]),
            protocol.LIMIT_FILES_FIELD: _with_hash([_BOOT_ID, "proc/self/cgroup", *limit_files(Folder("/"))]),
        },
    )
    changes = {
        name: value for name, value in launch.changes(launch.plan[0]).items() if base.get(name) != value
    }
    before = {name: f"={base[name]}" if name in base else "" for name in sorted(changes)}
    changes[protocol.BEFORE_ACTIVATE] = urlencode(before, errors="surrogateescape")
    warnings = list(launch.warnings)
    if not undoing and (binding := " and ".join(protocol.binding_in(base))):
        warnings.append(f"this removes your {binding} until you deactivate; to keep that, set it afterwards")
    return undoing | changes, warnings


def deactivation(environ: Mapping[str, str]) -> Changes:
    """What the user has set since the activation stays."""
    if protocol.BEFORE_ACTIVATE not in environ:
        return {}
    changes: Changes = {protocol.BEFORE_ACTIVATE: None}
    users = users_variables(environ)
    entries = parse_qsl(environ[protocol.BEFORE_ACTIVATE], keep_blank_values=True, errors="surrogateescape")
    for name, entry in (each for each in entries if each[0].isidentifier()):
        before = entry[1:] if entry else None
        if name == protocol.LD_PRELOAD:
            changes[name] = _without_our_preload(environ, before)
        elif name.startswith(protocol.PREFIX) and name not in (protocol.SPIN, protocol.HOME):
            changes[name] = before
        else:
            changes[name] = users.get(name)
    return changes


def _without_our_preload(environ: Mapping[str, str], before: str | None) -> str | None:
    kept = [entry for entry in protocol.preloads_in(environ) if not protocol.is_our_library(entry)]
    is_as_before = kept == protocol.preloads_in({protocol.LD_PRELOAD: before or ""})
    return before if is_as_before else ":".join(kept) or None


def _with_hash(paths: Iterable[str]) -> str:
    """As _native/activation.c reads it."""
    total, text = 0, ""
    for path in paths:
        text += f"//{path}"
        for byte in Folder("/").read(path) or b"":
            total = (total ^ byte) * _FNV_PRIME % 2**64
    return f"{total:x}{text}"
