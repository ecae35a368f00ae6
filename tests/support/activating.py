"""For tests of an activated shell and of reports."""

import json
import os
import re
import sys
from pathlib import Path

from support.running import ROOT, ompplace


def activating_environment(folder):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return {"PATH": path, "XDG_DATA_HOME": folder / "data", "XDG_CONFIG_HOME": folder / "config"}


def recipe(heading):
    section = (ROOT / "docs/activating.md").read_text().partition(f"### {heading}\n")[2]
    return re.search(r"```\w+\n(.*?)```", section, re.DOTALL)[1]


def account_in(path):
    return json.loads(ompplace("report", "--json", path).stdout)


def kinds_in(path):
    return account_in(path)["kinds"] if path.exists() else []
