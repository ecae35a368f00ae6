"""ompplace beside its peers, in the same run. Start it with `python -m benchmarks`."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.append(str(ROOT / "tests"))  # for the writer of made-up machines
