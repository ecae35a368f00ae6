"""A rank under someone else's launcher, as a value. Stored pickles name this module."""

from ompplace._record import Record


class Launcher(Record):
    name: str
    rank: int
    size: int
