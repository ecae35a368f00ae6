"""Splits a verb's words into options and operands. argparse would double what `run` adds to a start."""

from ompplace._errors import Error
from ompplace._options import Option
from ompplace._text import unquoted
from ompplace.cli._verbs import VERBS

_HELP = Option(flag="--help", short="-h", help="")
# As word processors and chat programs rewrite a pasted "--".
_DASHES = ("\u2013", "\u2014", "\u2212")
_UNITS = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}


class Arguments:
    def __init__(self) -> None:
        self.values: dict[str, str] = {}
        self.flags: set[str] = set()
        self.operands: list[str] = []

    def pass_to_script(self, word: str) -> None:
        """As the first argument of the Python script or module in the command, if there is one."""
        words = self.operands
        for at, each in enumerate(words):
            if each.endswith(".py") or (
                at > 1 and words[at - 1] == "-m" and "python" in " ".join(words[:at])
            ):
                words.insert(at + 1, word)
                return

    def process_ids(self) -> list[int]:
        words = " ".join(self.operands).replace(",", " ").split()
        if self.operands and not words:
            raise Error("the process id is empty, as when pgrep finds nothing; give a number")
        for word in words:
            if not word.isdecimal() or len(word) > 9 or not int(word):
                raise Error(f"{word!r:.40} is not a process id; give a number, as pgrep prints it")
        return [int(word) for word in words]

    def seconds(self, name: str, default: float, lowest: float, highest: float) -> float:
        if name not in self.values:
            return default
        value = _seconds_in(self.values[name])
        if not lowest <= value <= highest:
            raise Error(
                f"--{name} {self.values[name]!r:.40}: give seconds, from {lowest:g} to {highest:g}, "
                "or a time such as 30s, 5m or 1h30m"
            )
        return value


def _seconds_in(text: str) -> float:
    """Negative if it is no time."""
    import re

    part = r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*"
    text = unquoted(text).lower()
    try:
        if re.fullmatch(f"(?:{part})+", text[:80]) and not text[80:]:
            return sum(float(number) * _SECONDS[unit] for number, unit in re.findall(part, text))
        return float(text)
    except (KeyError, ValueError):
        return -1


def unknown(kind: str, word: str, known: list[str], way_out: str) -> Error:
    import difflib

    close = difflib.get_close_matches(word[:40].lower(), known, 1, 0.7)
    return Error(f"unknown {kind} {word!r:.60}; " + (f"did you mean {close[0]}?" if close else way_out))


def parse(verb: str, words: list[str]) -> Arguments:
    """A command's own words are never read as options: they begin at `--` or at the first operand."""
    known = {**VERBS[verb].by_flag, _HELP.flag: _HELP}
    long_form = {option.short: flag for flag, option in known.items() if option.short}
    arguments = Arguments()
    rest = iter(words)
    for word in rest:
        if word.startswith(_DASHES):
            raise Error(f"{word!r:.60} begins with a typographic dash; type it again with plain hyphens")
        if word == "--" or not word.startswith("-") or word == "-":
            if word != "--":
                arguments.operands.append(word)
            if word == "--" or VERBS[verb].plans:
                arguments.operands += rest
            continue
        if word[:2] in long_form and word[2:3] in tuple("=0123456789"):  # as in -n2
            word = f"{long_form[word[:2]]}={word[2:].removeprefix('=')}"
        option, equals, value = long_form.get(word, word).partition("=")
        name = option.removeprefix("--")
        if option not in known:
            raise _not_an_option(verb, option, list(known))
        if known[option].value:
            if not equals:
                value = next(rest, "--")
                if value.startswith("--"):
                    raise Error(f"{word} needs a value; see `ompplace {verb} --help`")
            if arguments.values.setdefault(name, value) != value:
                raise Error(f"{option} is given twice, as {arguments.values[name]!r:.40} and {value!r:.40}")
        elif equals:
            raise Error(f"{option} takes no value; write just {option}")
        else:
            arguments.flags.add(name)
    return arguments


def _not_an_option(verb: str, option: str, known: list[str]) -> Error:
    others = [
        name
        for name, other in VERBS.items()
        if any(option in (each.flag, each.short) for each in other.by_flag.values())
    ]
    if others:
        return Error(f"{option} is an option of {' and '.join(others)}, not of {verb}; drop it")
    return unknown("option", option, known, f"see `ompplace {verb} --help`")
