"""Preloads that did not load or must not have, runtimes that do not get on, and forks that hang."""

from collections.abc import Iterable, Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, Fix, diagnose, rerun
from ompplace._check.process import NO_FILE, PASSED_OVER, SPLIT, Process
from ompplace._check.sample import Sample
from ompplace._text import shell_word

_CAUSES = {
    NO_FILE: "there is no such file",
    PASSED_OVER: "it is damaged or of another kind, or the program is static",
    SPLIT: "it cuts a path at each space",
}


def judge_preloads(process: Process, sample: Sample) -> Iterator[Diagnosis]:
    runtimes = process.runtimes
    is_wrapper = not runtimes.callers and any(other.parent == process.pid for other in sample.processes)
    for path, cause in runtimes.unloaded.items() if process.files and not is_wrapper else ():
        yield diagnose(
            "preload-ignored" if cause == PASSED_OVER else "preload-missing",
            FAULT if runtimes.callers and protocol.family_of(path) else ADVICE,
            process,
            f"LD_PRELOAD names {path}, which the loader did not load: {_CAUSES[cause]}",
            _with_our_preload(process, " ".join(runtimes.unloaded).split()),
        )
    kmp = {
        copy.family: copy for copy in (*runtimes.in_use, *runtimes.preloaded) if copy.family != protocol.GNU
    }
    if any(protocol.MKL_INTEL_LAYER in path for path in process.files):
        kmp |= {copy.family: copy for copy in runtimes.copies if copy.family == protocol.INTEL}
    if len(kmp) > 1:
        message = (
            f"{kmp[protocol.LLVM]} and {kmp[protocol.INTEL]} are both loaded, and abort or hang together"
        )
        yield diagnose("runtime-clash", FAULT, process, message, _clash_fix(process, kmp[protocol.LLVM].path))
    elif runtimes.objection:
        message = (
            f"the preload {runtimes.preloaded[0]} can give wrong numbers with no error: {runtimes.objection}"
        )
        severity = ADVICE if runtimes.is_guess else FAULT
        yield diagnose("preload-too-old", severity, process, message, _with_our_preload(process))
    elif runtimes.splits:
        (path, calls), *_ = runtimes.splits.items()
        ways = " and ".join(f"{name} goes to {runtime}" for runtime, name in calls.items())
        message = (
            f"the calls of {path} split between runtimes, which gives wrong numbers with no error: {ways}"
        )
        yield diagnose("split-calls", FAULT, process, message, rerun({"bind": None}))
    with_threads = [copy for copy in runtimes.copies if any(t.starter == copy.path for t in process.busy)]
    if len(gnu := [copy for copy in with_threads if copy.family == protocol.GNU]) > 1:
        message = (
            f"{' and '.join(map(str, gnu))} each keep a pool of threads busy, and the idle threads of one "
            "spin while the other works"
        )
        yield diagnose("separate-pools", ADVICE, process, message, rerun({"bind": None}))
    if process.waits_for_team_in:
        message = (
            f"this fork of process {process.parent} waits in {process.waits_for_team_in} for the team that "
            "its parent had started; a fork has no such threads, so it will wait for ever"
        )
        yield diagnose("dead-team", FAULT, process, message, rerun({"bind": None}))


def _with_our_preload(process: Process, entries: Iterable[str] | None = None) -> Fix:
    """Without these entries of LD_PRELOAD, or without any runtime. ompplace adds its own libraries again."""

    def is_ours(entry: str) -> bool:
        return protocol.is_our_library(entry) or bool(
            process.options.allocator and protocol.allocator_of(entry)
        )

    listed = protocol.preloads_in(process.variables)
    unwanted = set(filter(protocol.family_of, listed) if entries is None else entries)
    kept = [entry for entry in listed if entry not in unwanted and not is_ours(entry)]
    variables = {protocol.LD_PRELOAD: ":".join(kept) or None} if unwanted or process.is_wiped else {}
    return Fix(options={"runtime": None}, variables=variables)


def _clash_fix(process: Process, libomp: str) -> Fix:
    if any(copy.family != protocol.GNU for copy in process.runtimes.preloaded):
        return _with_our_preload(process)
    if any(protocol.MKL_PREFIX in path for path in process.files):
        return Fix(variables={protocol.MKL_THREADING_LAYER: "GNU"})
    # The two have the same interface, so the callers of one can be pointed at the other.
    edits = [
        f"patchelf --replace-needed {shell_word(name)} {shell_word(libomp)} {shell_word(path)}"
        for path, names in process.runtimes.callers.items()
        for name in names
        if protocol.family_of(name) == protocol.INTEL
    ]
    return Fix(first=tuple(edits))
