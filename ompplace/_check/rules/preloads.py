"""Preloads that did not load, or must not have, and runtimes that cannot live together."""

from __future__ import annotations

import os
from collections.abc import Iterator

from ompplace import _protocol as protocol
from ompplace._check.diagnosis import ADVICE, FAULT, Diagnosis, diagnose
from ompplace._check.fixes import Fix, restart, with_our_preload
from ompplace._check.mapped import Mapped, split_preloads
from ompplace._check.process import Process
from ompplace._check.sample import Sample
from ompplace._process import procfs
from ompplace._runtime.rule import UNREADABLE, objection
from ompplace._text import shell_word


def judge_preloads(process: Process, sample: Sample) -> Iterator[Diagnosis]:
    mapped = sample.mapped[process.pid]

    def finding(code: str, message: str, fix: Fix, severity: str = FAULT) -> Diagnosis:
        return diagnose(code, severity, process, message, fix)

    is_wrapper = not mapped.consumers and any(other.parent == process.pid for other in sample.processes)
    split = split_preloads(process)
    unloaded = [*mapped.unloaded, *(piece for path in split for piece in path.split())]
    for path in split if process.files and not is_wrapper else ():
        yield finding(
            "preload-missing",
            f"LD_PRELOAD names {path}, which the loader did not load: it cuts a path at each space",
            with_our_preload(process, unloaded),
            FAULT if mapped.consumers and protocol.family_of(path) else ADVICE,
        )
    for entry in mapped.unloaded if process.files and not is_wrapper else ():
        missing = "/" not in entry or not os.path.exists(procfs.path_in(process.folder, entry))
        why = (
            "there is no such file"
            if missing
            else "it is damaged or of another kind, or the program is static"
        )
        yield finding(
            "preload-missing" if missing else "preload-ignored",
            f"LD_PRELOAD names {entry}, which the loader did not load: {why}",
            with_our_preload(process, unloaded),
            FAULT if mapped.consumers else ADVICE,
        )
    kmp = {copy.family: copy for copy in (*mapped.in_use, *mapped.preloaded) if copy.family != protocol.GNU}
    if any(protocol.MKL_INTEL_LAYER in path for path in process.files):
        kmp.update({copy.family: copy for copy in mapped.copies if copy.family == protocol.INTEL})
    if len(kmp) > 1:
        message = (
            f"{kmp[protocol.LLVM]} and {kmp[protocol.INTEL]} are both loaded, and abort or hang together"
        )
        yield finding("runtime-clash", message, _clash_fix(process, mapped))
    elif mapped.preloaded and mapped.preloaded[0].library:
        readable = [each for each in mapped.consumers if os.path.exists(each.elf.path)]
        unsafe = objection(mapped.preloaded[0].library, readable)
        if unsafe and unsafe.cause != UNREADABLE:  # as every file seems once its process has ended
            yield finding(
                "preload-too-old",
                f"the preload {mapped.preloaded[0]} can give wrong numbers with no error: {unsafe}",
                with_our_preload(process),
                ADVICE if mapped.is_guess else FAULT,
            )


def _clash_fix(process: Process, mapped: Mapped) -> Fix:
    if any(copy.family != protocol.GNU for copy in mapped.preloaded):
        return with_our_preload(process)
    if any(protocol.MKL_PREFIX in path for path in process.files):
        return restart(process, {protocol.MKL_THREADING_LAYER: "GNU"})
    # The two have the same interface, so the callers of one can be pointed at the other.
    llvm = next(copy for copy in mapped.copies if copy.family == protocol.LLVM)
    edits = [
        f"patchelf --replace-needed {shell_word(name)} {shell_word(llvm.path)} {shell_word(consumer.path)}"
        for consumer in mapped.consumers
        for name in consumer.elf.needed
        if protocol.family_of(name) == protocol.INTEL
    ]
    return restart(process, {}, edits)
