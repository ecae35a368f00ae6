"""`check` on a process with 1,000 threads."""

import shutil
import statistics
import subprocess
import sys

from benchmarks.measure import Settings, command, compare, duration, interleave, timed, verdict
from ompplace import check

SAMPLE = 0.25
THREADS = """
import threading, time
for _ in range(999):
    threading.Thread(target=time.sleep, args=(3600,), daemon=True).start()
print(flush=True)
time.sleep(3600)
"""


def run(settings: Settings) -> None:
    with subprocess.Popen([sys.executable, "-c", THREADS], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            assert check(process.pid).processes[0].threads == 1000
            timers = {
                "the command": command(
                    sys.executable, "-m", "ompplace", "check", process.pid, cwd=settings.folder
                ),
                "the library": timed(lambda: check(process.pid, interval=SAMPLE)),
            }
            if shutil.which("ps"):
                timers["ps"] = command("ps", "-L", "-o", "tid,psr,pcpu,stat", "-p", process.pid)
            times = interleave(timers, 12)
        finally:
            process.kill()
    beyond = {name: [seconds - SAMPLE for seconds in times[name]] for name in ("the command", "the library")}
    for name, seconds in beyond.items():
        middle = statistics.median(seconds)
        print(
            f"  {name} takes {duration(middle)} past the sample: in ms {verdict(1000 * middle, at_most=150)}"
        )
    if "ps" in times:
        compare("the command, beyond the sample / one ps -L", beyond["the command"], times["ps"])
