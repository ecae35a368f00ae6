"""Interleaved timing, and ratios with their spread."""

import ctypes
import platform
import random
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import ompplace

Timer = Callable[[], float]  # does the work, and gives its seconds


@dataclass
class Settings:
    folder: Path
    only: str
    chart: Path | None
    against: Path | None


def machine() -> str:
    topology = ompplace.Topology.read()
    counts = {"CPUs": topology.allowed, "cores": topology.cores, "nodes": topology.nodes}
    shape = ", ".join(f"{name}: {len(each)}" for name, each in counts.items())
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    kernel = platform.release().partition("-")[0]
    processor = models[0] if models else platform.machine()
    return f"{processor}; {shape}; Linux {kernel}; ompplace {ompplace.__version__}"


def timed(work: Callable[[], object], repeats: int = 1) -> Timer:
    def timer() -> float:
        begun = time.perf_counter()
        for _ in range(repeats):
            work()
        return (time.perf_counter() - begun) / repeats

    return timer


def command(*words: object, **keywords: object) -> Timer:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **keywords}
    return timed(lambda: subprocess.run([str(word) for word in words], check=True, **quiet))


def interleave(timers: Mapping[str, Timer], rounds: int, warm_up: bool = True) -> dict[str, list[float]]:
    """Each round runs every timer once, in a new order."""
    rng, samples = random.Random(0), {name: [] for name in timers}
    for _ in range(rounds + warm_up):
        for name in rng.sample(list(timers), len(timers)):
            samples[name].append(timers[name]())
    return {name: times[warm_up:] for name, times in samples.items()}


def duration(seconds: float) -> str:
    unit, scale = next(
        pair for pair in (("s", 1), ("ms", 1e-3), ("us", 1e-6), ("ns", 0)) if seconds >= pair[1]
    )
    return f"{seconds / (scale or 1e-9):.3g} {unit}"


def verdict(value: float, at_most: float | None = None, at_least: float | None = None) -> str:
    if at_most is not None:
        return f"target <= {at_most:g} " + ("met" if value <= at_most else "MISSED")
    if at_least is not None:
        return f"target >= {at_least:g} " + ("met" if value >= at_least else "MISSED")
    return ""


def compare(title: str, above: Sequence[float], below: Sequence[float], **target: float) -> None:
    low, middle, high = statistics.quantiles([a / b for a, b in zip(above, below, strict=False)], n=4)
    times = f"{duration(abs(statistics.median(above)))} / {duration(statistics.median(below))}"
    ratio = "{} [{}, {}]".format(*(f"{r:.3g}" if r < 100 else f"{r:.0f}" for r in (middle, low, high)))
    print(f"  {title:<46} {times:<21} {ratio:<24} {verdict(middle, **target)}".rstrip(), flush=True)


def report(title: str, figures: str, value: float = 0, **target: float) -> None:
    print(f"  {title:<46} {figures:<46} {verdict(value, **target)}".rstrip(), flush=True)


def skipped(what: str, need: str) -> None:
    print(f"  skipped {what}: it needs {need}", flush=True)


def has(*modules: str) -> bool:
    return all(map(find_spec, modules))


def build(settings: Settings, source: str, *flags: str) -> Path | None:
    target = settings.folder / Path(source).stem
    words = ["gcc", "-O2", "-o", target, Path(__file__).with_name(source), *flags]
    try:
        return (
            target if target.exists() or not subprocess.run(words, capture_output=True).returncode else None
        )
    except FileNotFoundError:
        return None


def load_peers(settings: Settings) -> ctypes.CDLL | None:
    path = build(settings, "peers.c", "-shared", "-fPIC", "-lhwloc")
    if path is None:
        return None
    peers = ctypes.CDLL(str(path))
    for function in (peers.time_hwloc_load, peers.time_hwloc_bitmap, peers.time_floor):
        function.restype = ctypes.c_double
    return peers
