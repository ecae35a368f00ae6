"""Whether the caller ignored SIGPIPE, which Python's start has hidden by ignoring it too."""

import os

from ompplace._process import procfs

_SIGPIPE_BIT = 1 << 12
# These pass on an ignored SIGPIPE. Python, Rust, Node and sshd ignore it for themselves, and then reset it.
_PASSERS = {*procfs.SHELLS, "make", "xargs", "find", "timeout", "time", "flock", "tini", "dumb-init"}
_PASSERS.remove("fish")  # It does as those do.


def was_sigpipe_ignored() -> bool:
    """From the parent, and so wrong only if something between its fork and our start has changed that."""
    parent = os.getppid()
    name, ignored = procfs.status(parent, "Name", "SigIgn")
    if name == "systemd":  # which ignores it for each service, unless the unit says otherwise
        return "INVOCATION_ID" in os.environ
    if not int(ignored or "0", 16) & _SIGPIPE_BIT:
        return False
    # A script has its own name, and its shell's file.
    return os.path.basename(procfs.link(str(parent), "exe")) in _PASSERS
