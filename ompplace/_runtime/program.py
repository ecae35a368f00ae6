"""Finds out what a command will really run, looking through shebangs and well-known wrappers."""

from __future__ import annotations

import os
import sys

from ompplace import _elf
from ompplace._elf import Elf, read_elf
from ompplace._linux import find_on_path
from ompplace._record import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping, Sequence

# Programs that only start another: the options that take a value, those that do not, and how many
# operands come before the command. Any other option makes the command opaque.
_WRAPPERS = {
    "env": ("-u --unset", "", 0),
    "nice": ("-n --adjustment", "", 0),
    "nohup": ("", "", 0),
    "setsid": ("", "-w --wait -f --fork", 0),
    "stdbuf": ("-i -o -e --input --output --error", "", 0),
    "time": ("-f -o --format --output", "-v -p -a --verbose", 0),
    "timeout": ("-s -k --signal --kill-after", "-v --verbose --foreground --preserve-status", 1),
}


# `NAME run COMMAND` runs the command in an environment of NAME's choosing.
_RUNNERS = ("uv", "poetry", "pipenv", "pdm", "hatch", "pixi", "conda")


class Program(Record):
    """`kind` is "python", "native" or "opaque". `environ` is what the program will find."""

    kind: str
    path: str
    environ: Mapping[str, str]
    elves: tuple[Elf, ...] = ()  # of every program on the way, the real one last
    flags: str = ""  # Python's one-letter options
    folders: tuple[str, ...] = ()  # what Python puts on sys.path besides its packages
    script: str = ""  # the name of the script or module that Python runs
    words: tuple[str, ...] = ()  # the bare name of what the user means to run, and its arguments
    is_indirect: bool = False  # `path` only leads to that, as a shell script or `uv run` does


def absolute(path: str) -> str:
    """In a working folder that has been deleted, a path can only stay relative."""
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        return path or "."


def resolved(path: str) -> str:
    path = absolute(path)
    return os.path.realpath(path) if os.path.isabs(path) else path


def own_identity() -> tuple[int, int, int]:
    """The ELF class, byte order and machine that our libraries are built for."""
    elf = read_elf(_elf.__file__)
    return elf.identity if elf else (0, 0, 0)


def find_executable(name: str, environ: Mapping[str, str], cwd: str = "") -> str | None:
    """The file that a shell would run for `name`. One that is given by its path need only exist."""
    if os.path.dirname(name):
        path = os.path.join(cwd, name)
        return path if os.path.exists(path) else None
    folders = environ.get("PATH", os.defpath).split(os.pathsep)
    search_path = os.pathsep.join(os.path.join(cwd, folder or ".") for folder in folders)
    if sys.platform == "linux":  # Importing shutil would add a third to a launch.
        return find_on_path(name, search_path)
    import shutil

    return shutil.which(name, path=search_path)


def this_interpreter(environ: Mapping[str, str]) -> Program:
    program = identify([sys.executable or "python3", "-c"], environ)
    standard = os.path.dirname(os.__file__)
    folders = [
        absolute(folder)
        for folder in sys.path
        if isinstance(folder, str) and (not folder.startswith(standard) or "-packages" in folder)
    ]
    flags = ("s" if sys.flags.no_user_site else "") + ("E" if sys.flags.ignore_environment else "")
    return program._replace(folders=tuple(folders), flags=flags)


def identify(command: Sequence[str], environ: Mapping[str, str], cwd: str = "") -> Program:
    program = _follow(command, environ, cwd)
    words = program.words
    if words[1:2] != ("run",) or words[0] not in _RUNNERS or not words[2:]:
        return program
    name, *arguments = words[2:]
    inner = _python(name, arguments, environ, cwd).words if _is_python(name) else words[2:]
    return program._replace(words=inner, is_indirect=True)


def _follow(command: Sequence[str], environ: Mapping[str, str], cwd: str) -> Program:
    words, elves = list(command), []
    path = words[0]
    script: tuple[str, ...] = ()  # the first one on the way, with its arguments
    for _ in range(16):
        found = find_executable(words[0], environ, cwd)
        path = absolute(found) if found else words[0]
        try:
            elf = read_elf(path) if found else None
            inner = _interpreter_line(path) if found and elf is None else None
        except (OSError, ValueError):
            break
        name = os.path.basename(path)
        if inner:
            script = script or (name, *words[1:])
            words = [*inner, path, *words[1:]]
            continue
        if elf is None:
            break
        elves.append(elf)
        if _is_python(name) or _is_python(os.path.basename(resolved(path))):
            return _python(path, words[1:], environ, cwd)._replace(elves=tuple(elves))
        if name not in _WRAPPERS:
            native = Program(kind="native", path=path, environ=environ, elves=tuple(elves))
            return native._replace(words=script or (name, *words[1:]), is_indirect=bool(script))
        words, environ = _unwrap(name, words[1:], environ)
        if not words:
            break
    return Program(kind="opaque", path=path, environ=environ, elves=tuple(elves))


def _is_python(name: str) -> bool:
    return name.rstrip("dmt").rstrip("0123456789.") in ("python", "pypy")


def _interpreter_line(path: str) -> list[str] | None:
    with open(path, "rb") as file:
        first, _, rest = os.fsdecode(file.read(4096)).partition("\n")
    if not first.startswith("#!"):
        return None
    if rest.startswith("'''exec' "):  # how pip and uv name an interpreter whose path is long or has spaces
        import shlex

        return shlex.split(rest.partition("\n")[0])[1:-2]
    words = first[2:].split()
    return [words[0], *words[2:]] if words[1:2] == ["-S"] and words[0].endswith("/env") else words


def _unwrap(name: str, words: list[str], environ: Mapping[str, str]) -> tuple[list[str], Mapping[str, str]]:
    """The wrapped command, empty if it cannot be told, and its environment."""
    with_value, without_value, operands = _WRAPPERS[name]
    changed = dict(environ)
    while words and words[0].startswith("-"):
        word = words.pop(0)
        if word == "--":
            break
        option, equals, value = word.partition("=") if word[:2] == "--" else (word[:2], word[2:], word[2:])
        if option in with_value.split():
            if not equals and words:
                value = words.pop(0)
            if name == "env":
                changed.pop(value, None)
        elif word not in without_value.split():
            return [], environ
    while name == "env" and words and "=" in words[0]:
        variable, _, value = words.pop(0).partition("=")
        changed[variable] = value
    return words[operands:], changed


def _python(path: str, words: list[str], environ: Mapping[str, str], cwd: str) -> Program:
    flags, folder, script = "", absolute(cwd), ""
    while words:
        word = words.pop(0)
        if not word.startswith("-"):
            script = resolved(os.path.join(cwd, word))
            folder = script if os.path.isdir(script) else os.path.dirname(script)
            break
        if word.startswith("--"):
            continue
        letters = next((word[1 : at + 1] for at, letter in enumerate(word) if letter in "cmWX"), word[1:])
        flags += letters
        if letters.endswith(("c", "m", "W", "X")):
            value = word[len(letters) + 1 :] or (words.pop(0) if words else "")
            script = value if letters[-1] == "m" else ""
        if not letters or letters[-1] in "cm":
            break
    return Program(
        kind="python",
        path=path,
        environ=environ,
        flags=flags,
        folders=() if "I" in flags or "P" in flags else (folder,),
        script=os.path.basename(script),
        words=(os.path.basename(script), *words),
    )
