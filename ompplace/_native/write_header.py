"""Writes protocol.h, which gives the C files the names in _protocol.py: write_header.py FOLDER"""

import json
import runpy
import sys
from pathlib import Path


def header() -> str:
    """A macro for each string, and a list for an array's braces for each tuple of strings."""
    names = runpy.run_path(str(Path(__file__).parents[1] / "_protocol.py"))
    lines = ["/* Made from _protocol.py. Do not edit. */"]
    for name, value in names.items():
        if name.isupper() and isinstance(value, (str, tuple)):
            strings = [value] if isinstance(value, str) else value
            lines.append(f"#define {name} {', '.join(map(json.dumps, strings))}")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    Path(sys.argv[1], "protocol.h").write_text(header())
