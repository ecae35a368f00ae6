"""Finds the memory allocator that `--allocator` names, by reading files alone."""

import os

from ompplace._errors import PreloadError
from ompplace._protocol import ALLOCATORS, LD_PRELOAD, allocator_of
from ompplace._runtime.choice import obstacle_to_preloads, users_preloads
from ompplace._runtime.loader import Loader
from ompplace._runtime.program import Program, own_identity, resolved
from ompplace._text import either


def choose_allocator(program: Program, request: str) -> str | None:
    """The file to preload, or None if the program has that allocator already. Raises PreloadError."""
    if obstacle := obstacle_to_preloads(program):
        raise PreloadError(f"--allocator {request}: {obstacle}; drop the option")
    loader = Loader(own_identity(), program.environ)
    path = None if request in ALLOCATORS else _checked(request, loader)
    for entry in users_preloads(program.environ):
        if (path and resolved(entry) == resolved(path)) or (not path and allocator_of(entry) == request):
            return None
        if allocator_of(entry):
            raise PreloadError(
                f"--allocator {request}, but {LD_PRELOAD} already names {entry}; remove one of the two"
            )
    for name in filter(allocator_of, program.elves[-1].needed if program.elves else ()):
        if allocator_of(name) == request:
            return None
        raise PreloadError(f"--allocator {request}, but {program.path} is linked to {name}; drop the option")
    return path or _installed(request, program, loader)


def _checked(path: str, loader: Loader) -> str:
    elf = loader.read(path)
    if elf is None or not (elf.soname or ".so" in os.path.basename(path)):
        why = loader.skipped.get(path, "it is no shared library") if os.path.exists(path) else "no such file"
        raise PreloadError(f"--allocator {path!r}: {why}; use {either([*ALLOCATORS, 'a path'])}")
    return path


def _installed(name: str, program: Program, loader: Loader) -> str:
    """The program's own environment comes first, then the active one, and then the system."""
    allocator = ALLOCATORS[name]
    own = os.path.dirname(os.path.dirname(program.path))
    is_environment = any(os.path.exists(f"{own}/{mark}") for mark in ("conda-meta", "pyvenv.cfg"))
    prefixes = [own if is_environment else None, *map(program.environ.get, ("VIRTUAL_ENV", "CONDA_PREFIX"))]
    paths = [f"{prefix}/lib/{soname}" for prefix in prefixes if prefix for soname in allocator.sonames]
    if found := next(filter(None, map(loader.find, [*paths, *allocator.sonames])), None):
        return found.path
    raise PreloadError(
        f"--allocator {name}: there is no {allocator.sonames[0]} in the environment or the system; install "
        f"{allocator.packages}, or give its path"
    )
