"""waits.py HOW LIBRARY...: keeps teams at work, and answers each line of input with how they wait."""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
import threading
import time

from teams import load

HARD_PAUSE = 2
how, *names = sys.argv[1:]
is_asked = False


def tell(*sleeps):
    """Only of work that began after the question."""
    global is_asked
    if is_asked:
        print(json.dumps({"pid": os.getpid(), "sleeps": list(map(bool, sleeps))}), flush=True)
    is_asked = bool(select.select([0], [], [], 0)[0])
    if is_asked and not os.read(0, 1):
        os._exit(0)


def work():
    while True:
        tell(*[library.team_sleeps() for library in libraries])


def rival():
    """A second team, which each SIGUSR1 starts or stops."""
    while signal.sigwait([signal.SIGUSR1]):
        while not signal.sigtimedwait([signal.SIGUSR1], 0):
            libraries[-1].team_sleeps()


if how.startswith("sets-"):
    os.environ["OMP_WAIT_POLICY"] = how.removeprefix("sets-")
elif how == "changes-its-mind":
    os.environ["OMP_WAIT_POLICY"] = "passive"
    del os.environ["OMP_WAIT_POLICY"]
elif how == "twin-word":  # libgomp stores this count, which equals its usual spin count
    os.environ["OMP_NUM_THREADS"] = "300000"
libraries = [load(name) for name in names]
if how == "long-region":
    libraries[0].team_sleeps_at_barriers(ctypes.CFUNCTYPE(None, ctypes.c_int)(tell))
elif how in ("fork", "helper"):
    libraries[0].team_sleeps()
    time.sleep(0.3)  # for libomp to stop spinning
    if how == "helper":
        sys.exit(subprocess.call([sys.executable, __file__, "regions", *names]))
    if os.fork():
        sys.exit(os.wait()[1])
elif how == "second-team":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    threading.Thread(target=rival, daemon=True).start()
elif how == "twin-word":
    libraries[0].team_resize(len(os.sched_getaffinity(0)))
elif how == "inner-regions":
    libraries[0].team_sleeps = libraries[0].team_sleeps_around_inner_regions
elif how == "reads-blocktime":
    usual = libraries[0].kmp_get_blocktime()
    while libraries[0].kmp_get_blocktime() == usual:
        tell(libraries[0].team_sleeps())
    sys.exit("the blocktime has changed")
elif how == "hard-pause":
    libraries[0].team_sleeps()
    libraries[0].omp_pause_resource_all(HARD_PAUSE)
elif how == "own-blocktime":
    libraries[0].kmp_set_blocktime(5000)
work()
