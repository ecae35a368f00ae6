"""Gives each Ray actor cores of its own: `Actor.options(**ompplace.ray.options(cores=4)).remote()`."""

import shlex
import sys
from collections.abc import Mapping
from typing import Any

from ompplace._errors import PlanError
from ompplace._keywords import errors_in_keywords
from ompplace._options import ALL_SIBLINGS, DECLARED, RAY, keywords_of, parse_options

__all__ = ["options"]


def _actors_python(runtime_env: Mapping[str, Any], python: str) -> str:
    """Ray lets py_executable replace an environment's interpreter, but still puts that first on PATH."""
    ray = sys.modules.get("ray")
    inherited = ray.get_runtime_context().runtime_env if ray and ray.is_initialized() else {}
    keys = {key for key, value in {**inherited, **runtime_env}.items() if value}
    if image := keys & {"container", "image_uri"}:
        raise PlanError(
            f"runtime_env has {min(image)}, which py_executable would undo; call ompplace.place()"
        )
    return "python" if keys & {"pip", "uv", "conda"} else python


def options(
    cores: int, *, python: str | None = None, runtime_env: Mapping[str, Any] | None = None, **plan: Any
) -> dict[str, Any]:
    """Actor options that claim `cores` whole cores, and choose the preload, on the node where it lands.

    `python` is the interpreter on the nodes, if its path is not this one's. `runtime_env` is added to.
    The other keywords are those plan options that concern a single worker.
    """
    offered = keywords_of(RAY)
    for name in plan:
        if name not in offered:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(offered)}")
    if runtime_env and "py_executable" in runtime_env:
        raise PlanError("runtime_env sets py_executable, which ompplace needs; pass it as python= instead")
    with errors_in_keywords():  # here, since Ray retries a failed start for ever
        parsed = parse_options({"claim": cores, **plan})
    values = {name: getattr(parsed, name) for name in plan if plan[name] is not None}
    flags = [
        f"{DECLARED[name].flag}={'all' if value == ALL_SIBLINGS else value}" for name, value in values.items()
    ]
    python = python or sys.executable
    words = [python, "-m", "ompplace", "run", f"--claim={parsed.claim}", "--wait", *flags]
    words += ["--", _actors_python(runtime_env or {}, python)]
    return {
        "num_cpus": parsed.claim,
        "runtime_env": {**(runtime_env or {}), "py_executable": shlex.join(words)},
    }
