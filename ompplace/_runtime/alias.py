"""A name for LD_PRELOAD, which splits at spaces and colons, expands `$`, and has no escape."""

import os
import stat

UNSAFE_IN_PRELOAD = frozenset(" :$\t\n")


def preload_name(path: str) -> str:
    """`path` itself if it is fit for LD_PRELOAD, or else a way to it through a link. Raises OSError."""
    if UNSAFE_IN_PRELOAD.isdisjoint(path):
        return path
    import hashlib

    folder, name = os.path.split(path)
    # Linking the folder keeps the library's own $ORIGIN right.
    target, tail = (folder, f"/{name}") if UNSAFE_IN_PRELOAD.isdisjoint(name) else (path, "")
    digest = hashlib.sha256(os.fsencode(target)).hexdigest()[:24]
    readable = "".join(letter for letter in name if letter not in UNSAFE_IN_PRELOAD)
    link = f"{_private_folder()}/{digest}" + ("" if tail else f"-{readable}")
    try:
        os.symlink(target, link)
    except FileExistsError:
        if not os.path.islink(link) or os.readlink(link) != target:
            raise OSError(f"{link} is in the way; remove it") from None
    return link + tail


def _private_folder() -> str:
    """A folder that no other user can write to or swap: what is in it gets loaded as code."""
    user = os.geteuid()
    for parent in (os.environ.get("XDG_RUNTIME_DIR"), os.environ.get("TMPDIR"), "/tmp", "/dev/shm"):
        if not parent or not os.path.isabs(parent) or not UNSAFE_IN_PRELOAD.isdisjoint(parent):
            continue
        folder = f"{parent}/ompplace-{user}"
        try:
            if not os.path.lexists(folder):
                os.makedirs(folder, 0o700, exist_ok=True)
            found, above = os.lstat(folder), os.stat(parent)
        except OSError:
            continue
        guarded = above.st_uid in (0, user) and (not above.st_mode & 0o022 or above.st_mode & stat.S_ISVTX)
        if guarded and stat.S_ISDIR(found.st_mode) and found.st_uid == user and not found.st_mode & 0o022:
            return folder
    raise OSError("there is no private folder for a link to it; set TMPDIR")
