"""Gives each Ray actor cores of its own: `Actor.options(**ompplace.ray.options(cores=4)).remote()`."""

import shlex
import sys
from collections.abc import Mapping
from typing import Any

from ompplace._errors import PlanError
from ompplace._keywords import errors_in_keywords
from ompplace._options import RAY, given_in_text, keywords_of, option_words, parse_options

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
    """Options for a Ray actor, which then claims cores of its own on the node where it lands.

    Args:
        cores: How many whole cores.
        python: The interpreter on the nodes, if its path is not this one's.
        runtime_env: The actor's own, which is added to.
        plan: Those keywords of OMPProcessManager that concern a single worker, such as `threads`.

    Returns:
        Keywords for `Actor.options(**options(cores=4)).remote()`.

    Raises:
        PlanError: A value is wrong, or `runtime_env` chooses an interpreter or an image.
        TypeError: A keyword is unknown.

    >>> options(cores=4)["num_cpus"]
    4
    """
    offered = keywords_of(RAY)
    for name in plan:
        if name not in offered:
            raise TypeError(f"unknown option {name!r}; the options are {', '.join(offered)}")
    if runtime_env and "py_executable" in runtime_env:
        raise PlanError("runtime_env sets py_executable, which ompplace needs; pass it as python= instead")
    with errors_in_keywords():  # here, since Ray retries a failed start for ever
        parsed = parse_options({"claim": cores, **plan})
    flags = ["=".join(option_words({name: value})) for name, value in given_in_text(parsed).items()]
    python = python or sys.executable
    words = [python, "-m", "ompplace", "run", *flags, "--wait"]
    words += ["--", _actors_python(runtime_env or {}, python)]
    return {
        "num_cpus": parsed.claim,
        "runtime_env": {**(runtime_env or {}), "py_executable": shlex.join(words)},
    }
