"""Programs that start their own workers, beside nothing set and beside counts set by hand."""

import os
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.measure import Settings, compare, duration, has, interleave, skipped, verdict
from ompplace import OMPProcessManager

HERE = Path(__file__).parent
RUN = [sys.executable, "-m", "ompplace", "run"]
WORKERS, ROUNDS, REQUESTS = 2, 15, 100
START = """
import multiprocessing, sys, time
context, times = multiprocessing.get_context(sys.argv[1]), []
for _ in range(40):
    begun = time.perf_counter()
    worker = context.Process(target=int)
    worker.start()
    worker.join()
    times.append(time.perf_counter() - begun)
print(sorted(times)[20])
"""


def _rivals(*options: str) -> dict[str, list[str]]:
    threads = OMPProcessManager(WORKERS, equal=True).plan[0].threads
    return {
        "nothing": [],
        "by hand": ["env", f"OMP_NUM_THREADS={threads}"],
        "ompplace": [*RUN, *options, "--"],
    }


def _report(title: str, times: dict[str, list[float]]) -> None:
    for peer in ("nothing", "by hand"):
        compare(f"{title} / {peer}", times["ompplace"], times[peer], at_most=1.1)


def _starts(method: str) -> None:
    def seconds(prefix: list[str]) -> float:
        return float(subprocess.check_output([*prefix, sys.executable, "-I", "-c", START, method]))

    rivals = _rivals("--children", str(WORKERS))
    times = interleave({name: partial(seconds, rivals[name]) for name in ("by hand", "ompplace")}, ROUNDS)
    added = statistics.median(
        ours - theirs for ours, theirs in zip(times["ompplace"], times["by hand"], strict=True)
    )
    compare(f"a worker's start and end, {method} / by hand", times["ompplace"], times["by hand"])
    print(f"    it adds {'-' * (added < 0)}{duration(abs(added))}: {verdict(added * 1000, at_most=2)} (ms)")


def _pool(method: str) -> None:
    def ask(parent: subprocess.Popen[str], job: str) -> float:
        print(job, file=parent.stdin, flush=True)
        return float(parent.stdout.readline())

    command = [sys.executable, str(HERE / "model.py"), method, str(WORKERS)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        running = {
            name: stack.enter_context(subprocess.Popen([*prefix, *command], **pipes))
            for name, prefix in _rivals("--children", str(WORKERS)).items()
        }
        for job in ("transformer", "boosting"):
            timers = {name: partial(ask, parent, job) for name, parent in running.items()}
            _report(f"{method} pool, {job}", interleave(timers, ROUNDS))


def _request(address: Path) -> float:
    begun = time.perf_counter()
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(address))
        connection.sendall(b"GET / HTTP/1.0\r\n\r\n")
        assert b" 200 " in connection.makefile("rb").read()
    return time.perf_counter() - begun


def _server(settings: Settings) -> None:
    tails: dict[str, list[float]] = {}

    def load(name: str) -> float:
        begun = time.perf_counter()
        with ThreadPoolExecutor(2 * WORKERS) as clients:
            waits = list(clients.map(_request, [settings.folder / name] * REQUESTS))
        tails.setdefault(name, []).append(statistics.quantiles(waits, n=100)[-1])
        return (time.perf_counter() - begun) / REQUESTS

    with ExitStack() as stack:
        for name, prefix in _rivals().items():
            options = [
                "--bind",
                f"unix:{settings.folder / name}",
                "--no-control-socket",
                "--log-level",
                "error",
            ]
            command = [*prefix, sys.executable, "-m", "gunicorn", "-w", str(WORKERS), *options, "model:app"]
            server = stack.enter_context(subprocess.Popen(command, cwd=HERE))
            stack.callback(server.terminate)
            while server.poll() is None and not os.path.exists(settings.folder / name):
                time.sleep(0.05)
        times = interleave({name: partial(load, name) for name in _rivals()}, ROUNDS)
    rates = ", ".join(f"{name} {1 / statistics.median(each):.0f}" for name, each in times.items())
    print(f"  gunicorn's requests a second: {rates}")
    _report("gunicorn, time a request", times)
    _report("gunicorn, 99th percentile", {name: each[1:] for name, each in tails.items()})


def run(settings: Settings) -> None:
    if OMPProcessManager().plan[0].threads < WORKERS or not has("torch", "sklearn", "gunicorn"):
        return skipped("the parents", "torch, scikit-learn, gunicorn and two cores")
    parts = {f"start {method}": partial(_starts, method) for method in ("fork", "spawn")}
    parts |= {f"pool {method}": partial(_pool, method) for method in ("fork", "spawn")}
    parts["gunicorn"] = partial(_server, settings)
    for name, part in parts.items():
        if settings.only in name:
            part()
