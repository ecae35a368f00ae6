"""`ompplace fix`."""

import json

from ompplace._check import mend
from ompplace._errors import Error
from ompplace._render.report import render_repair
from ompplace._render.terminal import Painter
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit


def main(arguments: Arguments) -> int:
    pids = arguments.process_ids()
    if not pids:
        raise Error("fix needs a process id, as in `ompplace fix 4242`; `ompplace check` finds the busy ones")
    interval = arguments.seconds("interval", 0.25, 0.02, 3600)
    repair, found = mend(pids, arguments.values.get("cpus"), "dry-run" in arguments.flags, interval)
    is_json = "json" in arguments.flags
    emit(json.dumps(repair.to_json(), indent=1) if is_json else render_repair(repair, found, Painter()))
    return 0 if repair.ok else 1
