"""Splits a verb's words into options and operands. argparse would double what `run` adds to a start."""

from __future__ import annotations

from ompplace._errors import Error

# A name ends in "=" if it takes a value.
PLAN_OPTIONS = (
    "workers= rank= strategy= smt= cpus= map= threads= equal reserve= kind= near= bind= memory= runtime= "
    "claim= from= no-home inherit"
)
VERBS = {
    "show": f"{PLAN_OPTIONS} json sysroot=",
    "run": f"{PLAN_OPTIONS} wait tag substitute grace= check",
    "env": f"{PLAN_OPTIONS} json format= sysroot=",
    "check": "json watch interval=",
    "capture": "sysroot=",
}
_SHORT = {"-n": "--workers", "-h": "--help"}
# As word processors and chat programs rewrite a pasted "--".
_DASHES = ("\u2013", "\u2014", "\u2212")


class Arguments:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.flags: set[str] = set()
        self.operands: list[str] = []

    def seconds(self, name: str, default: float, lowest: float, highest: float) -> float:
        try:
            value = float(self.values.get(name, default))
        except ValueError:
            value = -1
        if not lowest <= value <= highest:
            raise Error(f"--{name} {self.values[name]!r:.40}: give seconds, from {lowest:g} to {highest:g}")
        return value


def unknown(kind: str, word: str, known: list[str], way_out: str) -> Error:
    import difflib

    close = difflib.get_close_matches(word[:40].lower(), known, 1, 0.7)
    return Error(f"unknown {kind} {word!r:.60}; " + (f"did you mean {close[0]}?" if close else way_out))


def parse(verb: str, words: list[str]) -> Arguments:
    """A command's own words are never read as options: they begin at `--` or at the first operand."""
    names = [*VERBS[verb].split(), "help"]
    takes_command = "runtime=" in names
    arguments = Arguments()
    rest = iter(words)
    for word in rest:
        if word.startswith(_DASHES):
            raise Error(f"{word!r:.60} begins with a typographic dash; type it again with plain hyphens")
        if word == "--" or not word.startswith("-") or word == "-":
            arguments.operands += [word] * (word != "--")
            if word == "--" or takes_command:
                arguments.operands += rest
            continue
        if word.startswith("-n") and word[2:3] in tuple("=0123456789"):
            word = f"--workers={word[2:].removeprefix('=')}"
        option, equals, value = _SHORT.get(word, word).partition("=")
        name = option[2:] if option.startswith("--") else ""
        if f"{name}=" in names:
            if not equals:
                value = next(rest, "--")
                if value.startswith("--"):
                    raise Error(f"{word} needs a value; see `ompplace {verb} --help`")
            if arguments.values.setdefault(name, value) != value:
                raise Error(f"{option} is given twice, as {arguments.values[name]!r:.40} and {value!r:.40}")
        elif name not in names:
            raise _not_an_option(verb, option, names)
        elif equals:
            raise Error(f"{option} takes no value; write just {option}")
        else:
            arguments.flags.add(name)
    return arguments


def _not_an_option(verb: str, option: str, names: list[str]) -> Error:
    others = [other for other in VERBS if option[2:] in VERBS[other].replace("=", "").split()]
    if others and option.startswith("--"):
        return Error(f"{option} is an option of {' and '.join(others)}, not of {verb}; drop it")
    return unknown(
        "option", option, [f"--{name.rstrip('=')}" for name in names], f"see `ompplace {verb} --help`"
    )
