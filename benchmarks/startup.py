"""What a start costs: the runtime choice, `run`, and the import."""

import os
import shutil
import statistics
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.measure import Settings, command, compare, duration, has, interleave, skipped, timed, verdict
from benchmarks.release import compare_command, compare_statements
from ompplace import _linux
from ompplace._runtime.chooser import choose_runtime
from ompplace._runtime.program import identify

PACKAGES = 300


def _crowded_python(folder: Path) -> Path:
    """This environment's packages, and made-up ones of 300 files each; every third has 5 extensions."""
    venv.create(folder, symlinks=True)
    site, own = next(folder.glob("lib/python*/site-packages")), Path(sysconfig.get_path("purelib"))
    (site / "own.pth").write_text(f"{own}\n")
    for number in range(PACKAGES - len(list(own.glob("*.dist-info")))):
        name = f"package{number}"
        extensions = [f"{name}/fast{at}.so" for at in range(0 if number % 3 else 5)]
        for subfolder in (name, f"{name}-1.0.dist-info"):
            (site / subfolder).mkdir()
        for extension in extensions:
            shutil.copy(_linux.__file__, site / extension)
        files = [*extensions, *(f"{name}/part/module{at}.py" for at in range(300))]
        (site / f"{name}-1.0.dist-info/RECORD").write_text(
            "".join(f"{f},sha256={'x' * 43},1234\n" for f in files)
        )
    return folder / "bin/python"


def run(settings: Settings) -> None:
    if not has("torch", "sklearn"):
        return skipped("all of it", "torch and scikit-learn")
    python, crowded = sys.executable, str(_crowded_python(settings.folder / "crowded"))
    choices = {
        "here": timed(lambda: choose_runtime(identify([python, "-I"], os.environ))),
        f"with {PACKAGES} packages": timed(lambda: choose_runtime(identify([crowded, "-I"], os.environ))),
    }
    for (name, times), limit in zip(interleave(choices, 25).items(), (10, 100), strict=True):
        low, middle, high = statistics.quantiles(times, n=4)
        spread = f"{duration(middle)} [{duration(low)}, {duration(high)}]"
        print(f"  choosing the runtime {name}: {spread}, in ms {verdict(1000 * middle, at_most=limit)}")

    def started(*words: object) -> object:
        return command(*words, cwd=settings.folder)

    nothing = (python, "-c", "pass")
    timers = {
        "bare": started(*nothing),
        "import": started(python, "-c", "import ompplace"),
        "python -m ompplace run": started(python, "-m", "ompplace", "run", "--", *nothing),
        "ompplace run": started(Path(sysconfig.get_path("scripts"), "ompplace"), "run", "--", *nothing),
    }
    if shutil.which("numactl"):
        timers["numactl"] = started("numactl", "-C", min(os.sched_getaffinity(0)), *nothing)
    times = interleave(timers, 60)
    bare = times.pop("bare")
    for name, seconds in times.items():
        target = {"import": {"at_most": 0.25}, "numactl": {}}.get(name, {"at_most": 2.5})
        added = [total - own for total, own in zip(seconds, bare, strict=True)]
        compare(f"added by {name} / a bare start", added, bare, **target)
    (settings.folder / "nothing.py").touch()
    peers = {
        "torch": started(python, "-m", "torch.backends.xeon.run_cpu", "--disable-iomp", "nothing.py"),
        "ours": timers["ompplace run"],
    }
    times = interleave(peers, 4)
    compare("torch's run_cpu / ompplace run", times["torch"], times["ours"])
    compare_statements(
        settings,
        {"a worker's variables": "manager.env(0, command)"},
        f"manager, command = OMPProcessManager(), [{python!r}, '-I']",
    )
    compare_command(settings, "import", python, "-c", "import ompplace")
    compare_command(settings, "run", python, "-m", "ompplace", "run", "--", python, "-I", "-c", "pass")
    compare_command(settings, "run with nothing to survey", python, "-m", "ompplace", "run", "--", "true")
