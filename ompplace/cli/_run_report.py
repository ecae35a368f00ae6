"""`ompplace run --report`."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ompplace import _protocol as protocol
from ompplace._errors import Error
from ompplace._launch.command import Worker
from ompplace._render.account import render_account
from ompplace._render.terminal import Painter
from ompplace.cli._output import say
from ompplace.cli._report import read_account


@contextmanager
def reporting(workers: list[Worker]) -> Iterator[list[Worker]]:
    """Gives the workers to start in their place, and prints their account at the end."""
    if not any(map(protocol.is_our_library, protocol.preloads_in(workers[0].env))):
        yield workers
        say("there is no report, since the command ran without ompplace's library")
        return
    users_file = workers[0].env.get(protocol.REPORT_FILE)
    descriptor, path = tempfile.mkstemp(prefix="ompplace-report-")
    os.close(descriptor)
    try:
        yield [each._replace(env={**each.env, protocol.REPORT_FILE: path}) for each in workers]
        try:
            say(f"report\n\n{render_account(read_account(path), Painter(None))}")
            if users_file:
                with open(users_file, "ab") as file:
                    file.write(Path(path).read_bytes())
        except (Error, OSError) as error:  # The status stays the command's.
            say(f"the report is not complete: {error}")
    finally:
        Path(path).unlink(missing_ok=True)
