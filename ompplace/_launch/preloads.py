"""Which libraries a launch adds to LD_PRELOAD."""

from __future__ import annotations

import os

from ompplace import _protocol as protocol
from ompplace._errors import PreloadError
from ompplace._record import Record
from ompplace._runtime.choice import Choice, choose_runtime

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ompplace._runtime.program import Program

_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Preloads(Record):
    """Without any `paths`, nothing keeps the rules for children."""

    choice: Choice
    paths: tuple[str, ...] = ()
    runtime_paths: tuple[str, ...] = ()  # those that were proved safe for this program only


def choose_preloads(program: Program, request: str, binds: bool, needs_library: bool) -> Preloads:
    """Only the worker library can give a count as a default, or make a team give way."""
    is_unbound = not binds and request == "auto"
    choice = choose_runtime(program, "none" if is_unbound else request)
    if is_unbound and choice.accepts_preloads and not choice.preload:
        choice = choice._replace(reason="nothing is bound, so no runtime is needed")
    runtime = [choice.preload] if choice.preload and not choice.is_users else []
    if not choice.accepts_preloads or not (binds or runtime or needs_library):
        return Preloads(choice=choice)
    try:
        regions = [f"{_PACKAGE}/{protocol.REGIONS_LIBRARY}"] if choice.preload else []
        for_runtime = tuple(_loadable(path) for path in (*regions, *runtime))
        worker = _loadable(f"{_PACKAGE}/{protocol.WORKER_LIBRARY}")
    except OSError as error:
        # All or nothing: a runtime must not go unguarded, nor the regions library go alone.
        reason = f"{error.filename or 'a library'} cannot be preloaded: {error.strerror or error}"
        return Preloads(
            choice=choice._replace(preload=None, family=None, reason=reason, accepts_preloads=False)
        )
    return Preloads(choice=choice, paths=(worker, *for_runtime), runtime_paths=for_runtime)


def allocator_preloads(program: Program, request: str | None) -> tuple[str, ...]:
    if request is None:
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
