"""Picks the runtime to preload: applies the safe rule, and the user's wishes, to what a survey found."""

from __future__ import annotations

import os

from ompplace._errors import PreloadError
from ompplace._protocol import FAMILIES, GNU, INTEL, KMP_FAMILIES, LLVM, MKL_THREADING_LAYER, family_of
from ompplace._runtime.choice import Choice, Found, obstacle_to_preloads, runs_on_musl, users_preloads
from ompplace._runtime.loader import FOREIGN
from ompplace._runtime.program import absolute, identify
from ompplace._runtime.rule import CLASH, Objection, newness, objection, preference, version_of
from ompplace._runtime.survey import Survey, as_copy
from ompplace._text import counted

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._runtime.program import Program
    from ompplace._runtime.survey import Library


def choose_runtime(program: Program, request: str = "auto") -> Choice:
    if request not in ("auto", "none", *FAMILIES) and not os.path.isfile(request):
        raise PreloadError(
            f"--runtime {request!r}: no such file; use auto, {', '.join(FAMILIES)}, none or a path"
        )
    obstacle = obstacle_to_preloads(program)
    if obstacle:
        if request not in ("auto", "none"):
            raise PreloadError(f"--runtime {request}: {obstacle}; drop the option")
        return Choice(reason=obstacle, program=program.path, accepts_preloads=False)
    return _Chooser(program, request).choose()


class _Chooser:
    def __init__(self, program: Program, request: str) -> None:
        self.program, self.request = program, request
        self.explicit = request not in ("auto", "none")
        family = request if request in FAMILIES else family_of(request) if self.explicit else None
        self.survey = Survey(program, family)
        self.blind_spot = self.survey.blind_spot
        if self.blind_spot and self.explicit and program.kind != "python":
            # The best guess at what a script will run. It can only add copies and objections.
            python = identify(["python3"], program.environ)
            guess = Survey(python, family) if python.kind == "python" else self.survey
            paths = {copy.path for copy in self.survey.copies}
            self.survey.copies += [copy for copy in guess.copies if copy.path not in paths]
            self.survey.consumers = guess.consumers
        self.copies = sorted(self.survey.copies, key=preference, reverse=True)
        self.verdicts: dict[str, Objection] = {}
        self.warnings: list[str] = []

    def choose(self) -> Choice:
        users = self._users_runtime()
        if users:
            winner, reason = self._keep(users)
        elif self.request == "none":
            winner, reason = None, "--runtime none"
        elif self.explicit:
            winner, reason = self._obey()
        elif self.blind_spot:
            winner, reason = None, f"{self.blind_spot}, so no runtime can be proved safe"
        else:
            winner, reason = self._pick()
        self._warn_of_a_clash()
        found = [
            Found(
                path=copy.path,
                family=copy.family,
                owner=copy.owner,
                version=version_of(copy),
                chosen=copy is winner,
                reason=reason if copy is winner else str(self.verdicts.get(copy.path) or _loss(copy, winner)),
            )
            for copy in self.copies
        ]
        found += [
            Found(path=path, family=None, owner=None, version=None, chosen=False, reason=f"skipped: {why}")
            for path, why in self.survey.loader.skipped.items()
            if family_of(path) or why.cause != FOREIGN
        ]
        return Choice(
            reason=reason,
            program=self.program.path,
            preload=winner.path if winner else None,
            family=winner.family if winner else None,
            is_users=users is not None,
            found=tuple(found),
            packages=tuple(self.survey.packages),
            warnings=tuple(self.warnings),
        )

    def _warn_of_a_clash(self) -> None:
        needing = {consumer.family: consumer for consumer in self.survey.consumers}
        if needing.keys() >= KMP_FAMILIES:
            self.warnings.append(
                f"{needing[LLVM]} needs libomp and {needing[INTEL]} needs libiomp5, and a process that "
                "uses both aborts or hangs; load only one of the two, or install builds that use the same one"
            )

    def _adopt(self, copy: Library) -> Library:
        """The listed copy that is the same file, after listing this one if there is none."""
        for known in self.copies:
            if os.path.samefile(known.path, copy.path):
                return known
        self.copies.insert(0, copy)
        return copy

    def _users_runtime(self) -> Library | None:
        runtimes = []
        for entry in users_preloads(self.program.environ):
            elf = self.survey.loader.find(entry)
            copy = as_copy(elf, "LD_PRELOAD") if elf else None
            if copy:
                runtimes.append(self._adopt(copy))
            elif family_of(entry):
                self.warnings.append(
                    f"LD_PRELOAD names {entry}, which cannot be loaded; correct or remove it"
                )
        if {copy.family for copy in runtimes} >= KMP_FAMILIES:
            self.warnings.append("LD_PRELOAD names both libomp and libiomp5, which clash; remove one")
        return runtimes[0] if runtimes else None

    def _keep(self, users: Library) -> tuple[Library, str]:
        request = self.request
        same = request == users.family if request in FAMILIES else not self.explicit
        if not same and not (os.path.isfile(request) and os.path.samefile(request, users.path)):
            raise PreloadError(
                f"--runtime {request}, but LD_PRELOAD already names {users.path}; remove one of the two"
            )
        unsafe = objection(users, self.survey.consumers)
        if unsafe and unsafe.cause == CLASH:  # The worker library mends calls that would only split.
            self.warnings.append(f"{users.path} in LD_PRELOAD is unsafe: {unsafe}; remove it from LD_PRELOAD")
        return users, "already in LD_PRELOAD"

    def _obey(self) -> tuple[Library, str]:
        request = self.request
        if request in FAMILIES:
            candidates = [copy for copy in self.copies if copy.family == request]
            if not candidates:
                raise PreloadError(
                    f"--runtime {request}: no {FAMILIES[request].stem} is in reach of {self.program.path}; "
                    f"install {FAMILIES[request].source}, or give its path"
                )
        else:
            path = absolute(request)
            elf = self.survey.loader.read(path)
            copy = as_copy(elf, "--runtime") if elf else None
            if copy is None:
                why = self.survey.loader.skipped.get(path, "it is no libgomp, libomp or libiomp5")
                raise PreloadError(f"--runtime {request!r}: {why}; give the path of an OpenMP runtime")
            candidates = [self._adopt(copy)]
        winner = self._first_safe(candidates)
        if winner is None:
            raise PreloadError(
                f"--runtime {request}: {candidates[0].path} is unsafe to preload, because "
                f"{self.verdicts[candidates[0].path]}; use --runtime auto"
            )
        if self.blind_spot:
            self.warnings.append(f"{self.blind_spot}, so {winner.path} is preloaded without proof of safety")
        return winner, f"--runtime {request}" if request in FAMILIES else "given with --runtime"

    def _pick(self) -> tuple[Library | None, str]:
        consumers = self.survey.consumers
        if not consumers:
            return None, "no OpenMP code is in reach"
        if runs_on_musl():
            return None, "musl's loader ignores symbol versions, so no runtime can be proved safe"
        if self.program.kind == "native" and (wrapper := self.survey.wrapper_of_regions()):
            return None, f"{wrapper} wraps the runtime's calls, and a preload would take them from it"
        needed = {consumer.family for consumer in consumers}
        family = GNU if GNU in needed else INTEL if INTEL in needed else LLVM
        candidates = [copy for copy in self.copies if copy.family == family]
        reason = f"the newest copy that serves the {counted(len(consumers), 'OpenMP file')} in reach"
        if family == GNU and self.survey.stand_in:
            candidates = [self._adopt(self.survey.stand_in)]
            reason = "what this installation has in place of libgomp"
        elif family == GNU and self.program.environ.get(MKL_THREADING_LAYER, "").strip().upper() == "INTEL":
            return None, f"under {MKL_THREADING_LAYER}=INTEL, a libgomp would capture some of MKL's calls"
        if winner := self._first_safe(candidates):
            return winner, reason
        if candidates:
            return None, f"no copy is safe; as for the newest, {self.verdicts[candidates[0].path]}"
        return None, f"no {FAMILIES[family].stem} is in reach"

    def _first_safe(self, candidates: list[Library]) -> Library | None:
        for copy in candidates:
            unsafe = objection(copy, self.survey.consumers)
            if unsafe:
                self.verdicts[copy.path] = unsafe
        return next((copy for copy in candidates if copy.path not in self.verdicts), None)


def _loss(copy: Library, winner: Library | None) -> str:
    if winner is None:
        return "nothing is preloaded"
    if copy.family != winner.family:
        return f"not a {FAMILIES[winner.family].stem}"
    if newness(copy) == newness(winner):
        return "as new as the chosen copy, which comes first"
    return "older than the chosen copy" if newness(copy) < newness(winner) else "newer, but not asked for"
