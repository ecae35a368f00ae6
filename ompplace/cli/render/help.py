"""The text of `--help`."""

from collections.abc import Sequence

from ompplace._options import Option
from ompplace._render.terminal import table, wrapped
from ompplace.cli._verbs import VERBS

_OVERVIEW = """\
usage: ompplace VERB [OPTIONS]

Gives each OpenMP worker its own cores, in every runtime and import order.

{verbs}

examples:
  ompplace show -n 2
  ompplace run -n 2 -- python worker.py
  ompplace check
  ompplace fix 4242
  ompplace tune -- python job.py

`ompplace VERB --help` lists a verb's options; `ompplace --version`, the version."""


def _indented(lines: Sequence[str]) -> str:
    return "\n".join(f"  {line}" for line in lines)


def _listing(options: Sequence[Option]) -> str:
    def spelling(option: Option) -> str:
        return (f"{option.short}, " if option.short else "") + f"{option.flag} {option.value}".rstrip()

    return _indented(table([[spelling(option), option.help] for option in options]))


def help_text(name: str | None) -> str:
    if name is None:
        return _OVERVIEW.format(verbs=_indented(table([[key, verb.summary] for key, verb in VERBS.items()])))
    verb = VERBS[name]
    blocks = [
        f"usage: ompplace {name} {verb.usage}",
        "\n".join(wrapped(verb.description)),
        _listing(verb.options) if verb.options else "",
    ]
    if verb.plans:
        blocks.append(f"plan options:\n{_listing(verb.plan_options)}")
    return "\n\n".join([*filter(None, blocks), f"examples:\n{_indented(verb.examples)}"])
