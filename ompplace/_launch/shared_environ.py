"""The one place that changes os.environ, so that other threads can still see it as it was."""

import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_turn = threading.RLock()  # held for as long as changes are installed
_state = threading.Lock()  # held for a moment
_originals: list[dict[str, str | None]] = []


def original_environment() -> dict[str, str]:
    """os.environ without what any `installed` block has put there."""
    with _state:
        merged: dict[str, str | None] = dict(os.environ.copy())
        for saved in reversed(_originals):
            merged.update(saved)
    return {name: value for name, value in merged.items() if value is not None}


def write(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def installed(changes: Mapping[str, str | None]) -> Iterator[None]:
    """Apply `changes` to os.environ, one thread at a time."""
    with _turn:
        with _state:
            # In a nested block, what only the outer one set must not show.
            undone = {name: value for saved in reversed(_originals) for name, value in saved.items()}
            changes = {**undone, **changes}
            _originals.append({name: os.environ.get(name) for name in changes})
        try:
            with _state:
                write(changes)
            yield
        finally:
            with _state:
                write(_originals.pop())


def _reset_locks() -> None:
    global _turn, _state
    _turn, _state = threading.RLock(), threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
