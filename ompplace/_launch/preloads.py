"""Which libraries a launch adds to LD_PRELOAD."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._errors import PreloadError
from ompplace._record import Record
from ompplace._runtime.choice import Choice, without_runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._runtime.program import Program

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Preloads(Record):
    """Without any `paths`, nothing keeps the rules for children."""

    choice: Choice
    paths: tuple[str, ...] = ()
    runtime_paths: tuple[str, ...] = ()  # those that were proved safe for this program only


def runtime_choice(program: Program, request: str, wants_one: bool, needs_survey: bool) -> Choice:
    """Under `auto` a runtime is preloaded only if the caller `wants_one`. To look for one takes time."""
    reason = "--runtime none" if request == "none" else "copies of libgomp share a pool as they are loaded"
    is_wanted = wants_one or request not in ("auto", "none")
    if not is_wanted and not needs_survey:
        return without_runtime(program, reason)
    from ompplace._runtime.chooser import choose_runtime

    choice = choose_runtime(program, request)
    if is_wanted or choice.is_users or not choice.accepts_preloads:
        return choice
    return choice._replace(preload=None, reason=reason)


def choose_preloads(choice: Choice, needs_library: bool) -> Preloads:
    runtime = [choice.preload] if choice.preload and not choice.is_users else []
    if not choice.accepts_preloads:
        return Preloads(choice=choice)
    if not runtime and not needs_library:
        unused = choice if choice.preload else choice._replace(reason="nothing is bound, so none is needed")
        return Preloads(choice=unused)
    try:
        for_runtime = tuple(map(_loadable, runtime))
        worker = _loadable(f"{_PACKAGE}/{protocol.WORKER_LIBRARY}")
    except OSError as error:
        # All or nothing: without our library, a runtime could split the calls of code that is loaded later.
        reason = f"{error.filename or 'a library'} cannot be preloaded: {error.strerror or error}"
        return Preloads(
            choice=choice._replace(preload=None, family=None, reason=reason, accepts_preloads=False)
        )
    return Preloads(choice=choice, paths=(worker, *for_runtime), runtime_paths=for_runtime)


def allocator_preloads(program: Program, request: str | None) -> tuple[str, ...]:
    if request is None or request == protocol.SYSTEM_ALLOCATOR:
        return ()
    from ompplace._runtime.allocator import choose_allocator

    path = choose_allocator(program, request)
    try:
        return (_loadable(path),) if path else ()
    except OSError as error:
        raise PreloadError(f"--allocator {request}: {path} cannot be preloaded: {error.strerror}") from None


def _loadable(path: str) -> str:
    """A name for the file that LD_PRELOAD can hold. Raises OSError."""
    os.stat(path)
    if path.isprintable() and not any(letter in path for letter in " :$"):
        return path
    from ompplace._runtime.alias import preload_name

    return preload_name(path)
