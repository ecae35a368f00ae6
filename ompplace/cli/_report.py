"""`ompplace report`, and the end of `run --report`."""

import json
import os
from dataclasses import asdict

from ompplace._check.account import Account, account_of
from ompplace._check.records import read_records
from ompplace._errors import Error
from ompplace._protocol import REPORT_FILE
from ompplace._render.account import render_account
from ompplace._render.terminal import Painter
from ompplace._topology import Topology
from ompplace.cli._arguments import Arguments
from ompplace.cli._output import emit


def read_account(path: str) -> Account:
    return account_of(*read_records(path), Topology.read())


def main(arguments: Arguments) -> int:
    path, *others = arguments.operands or [os.environ.get(REPORT_FILE, "")]
    if others or not path:
        raise Error(f"report needs one file, the one that {REPORT_FILE} named")
    try:
        account = read_account(path)
    except FileNotFoundError:
        raise Error(
            f"there is no file {path!r:.80}; it is made once a process under ompplace with OMPPLACE_REPORT "
            "has something to report"
        ) from None
    is_json = "json" in arguments.flags
    emit(
        json.dumps({"format": 1, **asdict(account)}, indent=1)
        if is_json
        else render_account(account, Painter())
    )
    return 0
