"""`ompplace env`: one worker's variables, for a shell, an env file or JSON."""

import json
from collections.abc import Mapping

from ompplace._dispatch import prepare
from ompplace._errors import Error
from ompplace._launch.command import resolve
from ompplace._launch.environment import Changes
from ompplace._launch.job import Job
from ompplace._launch.launch import Launch
from ompplace._plan import Placement
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit, warn
from ompplace.cli._planning import given_environment, typed_job
from ompplace.cli.render.variables import for_posix_shell


def launch_by_variables(job: Job, command: list[str], environ: Mapping[str, str]) -> Launch:
    """It has no name of its own, since its file serves many starts."""
    return prepare(job._replace(id="", preloads_runtime=True, is_plain=False), command, environ)


def variables_json(changes: Changes) -> dict[str, object]:
    return {
        "env": {name: value for name, value in changes.items() if value is not None},
        "unset": [name for name, value in changes.items() if value is None],
    }


def _as_json(changes: Changes, placement: Placement) -> str:
    worker = {**placement.to_json(), "taskset": str(placement.cpus), **variables_json(changes)}
    return json.dumps({"format": 1, **worker}, indent=1)


def _as_shell(changes: Changes, placement: Placement) -> str:
    # With the comment last, it also survives an eval without quotes.
    return "\n".join([*for_posix_shell(changes), f"# taskset -c {placement.cpus}"])


def _as_file(changes: Changes, placement: Placement) -> str:
    for name, value in changes.items():
        # Docker takes these as they are, while systemd and dotenv readers interpret them.
        if value and (not value.isprintable() or set(value) & set("\"'\\$`")):
            raise Error(f"{name}={value!r:.80} cannot be written in an env file; use --format sh or json")
    lines = [f"# unset {name}" if value is None else f"{name}={value}" for name, value in changes.items()]
    # If the file is saved with CRLF, a shell complains of the carriage return on the empty line.
    return "\n".join([*lines, "", f"# taskset -c {placement.cpus}"])


_FORMATS = {"sh": _as_shell, "file": _as_file, "json": _as_json}


def main(arguments: Arguments) -> int:
    style = arguments.values.get("format", "json" if "json" in arguments.flags else "sh").strip().lower()
    if style not in _FORMATS:
        raise Error(f"--format {style!r:.40}: use one of {', '.join(_FORMATS)}")
    if "json" in arguments.flags and style != "json":
        raise Error(f"--json and --format {style} contradict each other; drop one")
    if "claim" in arguments.values:
        raise Error("a claim would end as soon as env does; use `ompplace run --claim CORES -- COMMAND`")
    environ = given_environment()
    if arguments.operands:
        resolve(arguments.operands[0], environ)
    job = typed_job(arguments, environ)
    if len(job.plan) > 1:
        raise Error(f"env prints one worker of the {len(job.plan)}; add --rank 0 to {len(job.plan) - 1}")
    launch = launch_by_variables(job, arguments.operands, environ)
    placement = launch.plan[0]
    text = _FORMATS[style](launch.changes(placement, as_variables=True), placement)
    for message in launch.warnings:
        warn(message)
    if job.options.memory not in ("auto", "none"):
        warn(f"no variable can carry --memory {job.options.memory}; use `ompplace run` for that")
    emit(text)
    return 0
