"""Runs the benchmarks, and prints each ratio with its spread and its target."""

import argparse
import compileall
import importlib
import os
import tempfile
from pathlib import Path

import ompplace
from benchmarks.measure import Settings, machine

SUITES = (
    "topology",
    "masks",
    "startup",
    "activated",
    "checking",
    "fixing",
    "home",
    "turns",
    "faults",
    "crowding",
    "short_teams",
    "watching",
    "sharing",
    "children",
    "parents",
    "serving",
    "searching",
    "tuning",
    "work",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    choices = f"all, or any of {', '.join(SUITES)}"
    parser.add_argument("suites", nargs="*", metavar="SUITE", default=["work"], help=f"{choices} (work)")
    parser.add_argument(
        "--only", default="", help="in the long suites, only the parts with this in their name"
    )
    parser.add_argument("--chart", type=Path, help="the SVG file of `work` (work.svg), `turns`, `crowding`")
    parser.add_argument("--against", type=Path, help="also compare with the release built in this clone")
    arguments = parser.parse_args()
    for name in set(arguments.suites) - {"all", *SUITES}:
        parser.error(f"there is no suite {name!r}; choose {choices}")
    for name in [
        name for name in os.environ if name.startswith(("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_"))
    ]:
        del os.environ[name]
    compileall.compile_dir(Path(ompplace.__file__).parent, quiet=2)  # as pip does when it installs
    if arguments.against:
        compileall.compile_dir(arguments.against / "ompplace", quiet=2)
    print(machine())
    print("A ratio is a median over interleaved rounds, with its quartiles in brackets.")
    with tempfile.TemporaryDirectory() as folder:
        settings = Settings(Path(folder), arguments.only, arguments.chart, arguments.against)
        for name in SUITES if "all" in arguments.suites else arguments.suites:
            print(f"\n{name}", flush=True)
            importlib.import_module(f"benchmarks.{name}").run(settings)


main()
