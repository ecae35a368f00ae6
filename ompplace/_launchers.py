"""A rank under someone else's launcher, as a value. Stored pickles name this module."""

from ompplace._record import Record


class Launcher(Record):
    """From `detect_launcher`: the launcher's `name`, and this process's `rank` of `size` on this host.

    >>> detect_launcher({"MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "2"}).size
    2
    """

    name: str
    rank: int
    size: int
