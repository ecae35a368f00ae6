"""Writes the shell lines that mend findings. All that concern one command get the same line."""

from __future__ import annotations

import os
import shlex
import sys
from collections.abc import Iterable, Mapping

from ompplace import _protocol as protocol
from ompplace._check.fixes import Fix, Restart
from ompplace._check.origins import is_engine, is_notebook, origin_of, row_of, workers_of
from ompplace._check.process import Process
from ompplace._check.sample import Sample
from ompplace._check.secrets import without_secrets
from ompplace._process import procfs
from ompplace._runtime.program import find_executable
from ompplace._text import shell_word

_LONGEST_COMMAND = 2000
_WHO_THE_WORKERS_ARE = {"--workers", "--map", "--strategy", "--near", "--from"}
# An option of a fix takes the place of these of the user's.
_REPLACES = {
    "--cpus": "--map --near --claim --wait --threads",
    "--workers": "--map --near --strategy --claim --wait --threads",
    "--claim": "--map --near --cpus --threads",
    "--children": "--inherit --threads",
}


def our_command(*words: object) -> str:
    found = find_executable("ompplace", os.environ)
    return " ".join(["ompplace" if found else f"{shell_word(sys.executable)} -m ompplace", *map(str, words)])


def typed_options(origin: Process) -> dict[str, object]:
    """Those of the `ompplace run` that started it. A switch has the value True."""
    try:
        words = [word.partition("=") for word in shlex.split(origin.flags)]
    except ValueError:
        words = []
    options: dict[str, object] = {name: value if equals else True for name, equals, value in words}
    rank, workers = (origin.variables.get(name, "1") for name in (protocol.RANK, protocol.WORKERS))
    # Without them the line would start other workers than this one, or with this one's arguments.
    if origin.is_planned and workers != "1" and options.keys().isdisjoint(_WHO_THE_WORKERS_ARE):
        options |= {"--workers": workers, "--rank": rank}
    if options.pop("--substitute", None) and workers != "1":
        options["--rank"] = rank
    return options


def command_of(process: Process, sample: Sample) -> object:
    """The same value for all the processes that one shell line starts."""
    origin = origin_of(process, sample)
    return (origin.job, typed_options(origin).get("--rank")) if origin.job else origin.pid


class Lines:
    """Among `fixes` that disagree, the first counts."""

    def __init__(self, fixes: Iterable[Fix], sample: Sample) -> None:
        self._sample = sample
        self._wishes: dict[object, list[Restart]] = {}
        for fix in fixes:
            for each in fix.restarts:
                self._wishes.setdefault(command_of(each.process, sample), []).append(each)

    def write(self, fix: Fix, live: str | None) -> tuple[str, bool]:
        """The line, and whether it restarts anything."""
        commands, cells = [], []
        for key in dict.fromkeys(command_of(each.process, self._sample) for each in fix.restarts):
            wishes = self._wishes[key]
            origin = origin_of(wishes[0].process, self._sample)
            if is_notebook(origin) and not any(wish.variables or wish.first for wish in wishes):
                cells.append(self._cell(origin, wishes))
            else:
                commands.append(self._line(origin, wishes))
        if cells and live:
            return live, False
        remark = f"# {'; '.join(cells)}" if cells else ""
        return fix.line or f"{' & '.join(commands)}  {remark}".strip(), bool(commands)

    def _cell(self, kernel: Process, wishes: list[Restart]) -> str:
        """A kernel cannot be started by hand, and its state is what the user wants to keep."""
        options = _first_options(wishes)
        names = [
            name for name in ("rank", "workers", "threads", "cpus") if options.get(f"--{name}") is not None
        ]
        values = [options[f"--{name}"] for name in names]
        keywords = [
            f"{n}={v if isinstance(v, int) else str(v)!r}" for n, v in zip(names, values, strict=True)
        ]
        return f"in a cell of process {kernel.pid}: import ompplace; ompplace.place({', '.join(keywords)})"

    def _line(self, origin: Process, wishes: list[Restart]) -> str:
        variables = {name: value for wish in reversed(wishes) for name, value in wish.variables.items()}
        inner = {name: value for wish in reversed(wishes) for name, value in wish.inner_variables.items()}
        words = _env(variables)
        if is_notebook(origin):
            return " ".join([*words, "YOUR_JUPYTER_COMMAND"])
        if origin.is_planned or any(wish.options is not None for wish in wishes):
            words.append(our_command("run", *_option_words(self._options(origin, wishes)), "--"))
        words += [*_env(inner), _own_command(origin, max(wish.own_count for wish in wishes))]
        line = _with_input(" ".join(words), origin)
        first = list(dict.fromkeys(command for wish in wishes for command in wish.first))
        if origin.working_folder not in ("", procfs.link("self", "cwd")):
            first.append(f"cd {shell_word(origin.working_folder)}")
        return " && ".join([*first, line])

    def _options(self, origin: Process, wishes: list[Restart]) -> dict[str, object]:
        removed = {name for wish in wishes for name, value in (wish.options or {}).items() if value is None}
        wanted, for_workers = _first_options(wishes), self._for_workers(origin)
        if for_workers is not None:
            # What suits one of its workers says nothing of them all.
            own = _first_options([wish for wish in wishes if wish.process is origin])
            wanted = {name: own[name] for name in own if name not in ("--bind", "--threads")} | for_workers
        typed = typed_options(origin)
        removed |= {name for option in wanted for name in _REPLACES.get(option, "").split()}
        if not removed.isdisjoint(typed.keys() & {"--map", "--near"}):
            typed["--workers"] = origin.variables.get(protocol.WORKERS, "1")
        return {name: value for name, value in typed.items() if name not in removed} | wanted

    def _for_workers(self, origin: Process) -> dict[str, object] | None:
        """None unless it is a parent, which leaves the computing to several workers."""
        if is_engine(origin, self._sample):
            return {}
        workers = len(workers_of(origin, self._sample))
        has_team = len(origin.busy) > 1 and self._sample.computes(origin)
        if workers < 2 or has_team:
            return None
        if workers <= len(origin.planned or self._sample.reach(origin)):
            return {"--children": workers}
        row = row_of(origin)
        return {} if row and row.flags else {"--bind": "worker", "--threads": 1}


def _first_options(wishes: list[Restart]) -> dict[str, object]:
    """Each fix's options make sense only together. Those that keep two commands apart matter most."""
    given = [{n: value for n, value in (wish.options or {}).items() if value is not None} for wish in wishes]
    given.sort(key=lambda options: options.keys().isdisjoint(("--rank", "--claim")))
    return next(filter(None, given), {})


def _option_words(options: Mapping[str, object]) -> list[str]:
    words = []
    for name, value in options.items():
        if (name, str(value)) != ("--workers", "1"):
            words += ["-n" if name == "--workers" else name, *([] if value is True else [str(value)])]
    return list(map(shell_word, words))


def _env(variables: Mapping[str, str | None]) -> list[str]:
    words = [f"-u {name}" for name, value in variables.items() if value is None]
    words += [f"{name}={shell_word(value)}" for name, value in variables.items() if value is not None]
    return ["env", *words] if words else []


def _own_command(process: Process, own_count: int) -> str:
    if process.title or not process.command[0] or sum(map(len, process.command)) > _LONGEST_COMMAND:
        return "YOUR_COMMAND"
    row = row_of(process)
    is_known = row is not None and not row.runs_a_command
    words = without_secrets(process.command, lambda word: _is_file(process, word), is_known)
    if own_count and row:
        for at in range(1, len(words)):
            words[at] = str(own_count) if words[at - 1] in row.pool_flags.split() else words[at]
    return " ".join(map(shell_word, words))


def _is_file(process: Process, word: str) -> bool:
    return bool(word) and os.path.exists(procfs.path_in(process.folder, word))


def _with_input(line: str, process: Process) -> str:
    source = procfs.link(process.folder, "fd/0")
    if source.startswith("/") and os.path.isfile(procfs.path_in(process.folder, source)):
        return f"{line} < {shell_word(source)}"
    is_fed = source.startswith("pipe:") and os.path.basename(process.executable) == "xargs"
    return f"YOUR_INPUT | {line}" if is_fed else line
