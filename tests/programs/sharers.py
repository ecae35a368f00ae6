"""sharers.py STEPS SPINNER TEAM_PROGRAM...: two users start, kill and claim at random. Needs root.

It fails if a core ever has two pinned threads, and prints how long each other trouble lasted at most.
Each job is a fork of this process that calls the command line, since Python starts slowly in an emulator.
"""

import json
import os
import random
import select
import signal
import sys
import time
from collections import Counter
from typing import NamedTuple

import ompplace.cli._run
from ompplace import Topology, _protocol
from ompplace._process import locks, procfs

USERS = (60001, 60002)
PATIENCE, MOST_JOBS, MOST_BUSY = 30, 6, 8
HOST = Topology.read()
CORE_OF = {cpu: core for core in HOST.cores for cpu in core}
steps, spinner, *programs = sys.argv[1:]
rng = random.Random(0)


class Thread(NamedTuple):
    job: int
    tid: int
    is_leader: bool
    mask: set
    cpu: int
    is_busy: bool


def choose_job(room):
    """Its kind, its words, and its number of busy threads."""
    kind = rng.choice(["threads", "threads", "variable", "claim", "full", "stranger"])
    size = rng.randint(2, max(3, len(HOST.cores) // 4))
    is_busy = kind != "full" and size <= room and rng.random() < 0.7
    program = [rng.choice(programs), "regions" if is_busy else "idle"]
    if kind == "stranger":  # which knows nothing of ompplace
        return kind, ["taskset", "-c", str(rng.choice(list(HOST.online))), spinner], 1
    before = {
        "threads": ["--threads", str(size), "--"],
        "variable": ["--", "env", f"OMP_NUM_THREADS={size}"],
        "claim": ["--claim", str(size), "--"],
        "full": ["--"],
    }
    return kind, ["run", *before[kind], *program], size if is_busy else 0


def start(words):
    """Gives its id, or None if it was refused, as a claim may be."""
    user, (reading, writing) = rng.choice(USERS), os.pipe()
    if not (pid := os.fork()):
        os.dup2(writing, 1)
        os.dup2(writing, 2)
        os.setsid()
        os.setgroups([])
        os.setgid(user)
        os.setuid(user)
        if words[0] != "run":
            os.execvp(words[0], words)
        os._exit(ompplace.cli.main(words))
    os.close(writing)
    assert select.select([reading], [], [], PATIENCE)[0], f"{words} never started"
    said = os.read(reading, 4096).decode()
    os.close(reading)
    if said == "ready\n":
        return pid
    assert "--claim" in said and " free" in said, said
    os.waitpid(pid, 0)
    return None


def kill(pid):
    family = procfs.with_descendants([pid])
    for each in family:
        try:
            os.kill(each, signal.SIGKILL)
        except ProcessLookupError:
            pass
    os.waitpid(pid, 0)
    while any(procfs.mapped_code(f"{each}/task/{tid}") for each in family for tid in procfs.thread_ids(each)):
        time.sleep(0.01)


def look(jobs):
    threads = []
    for job, (_, busy) in jobs.items():
        pid = procfs.with_descendants([job])[-1]  # A claim's program is below its supervisor.
        for tid, stat in procfs.thread_stats(pid).items():
            is_busy = bool(busy) and procfs.name(tid) not in _protocol.WATCHER_NAMES
            threads.append(Thread(job, tid, tid == pid, os.sched_getaffinity(tid), stat.last_cpu, is_busy))
    return threads


def assert_one_pin_a_core(pinned):
    first_on = {}
    for thread in pinned:
        first = first_on.setdefault(CORE_OF[min(thread.mask)], thread)
        # A look takes time, in which a core can change hands.
        are_still_there = all(os.sched_getaffinity(each.tid) == each.mask for each in (first, thread, first))
        assert first is thread or not are_still_there, f"{first} and {thread} are pinned to one core"


def troubles(jobs):
    threads, claims = look(jobs), locks.claims()
    # A leader has one CPU only on its way home.
    pinned = [thread for thread in threads if len(thread.mask) == 1 and not thread.is_leader]
    assert_one_pin_a_core(pinned)
    counts["looks"] += 1
    counts["pins seen"] += len(pinned)
    busy_on = Counter(thread.cpu for thread in threads if thread.is_busy)
    has_idle_core = any(not any(busy_on[cpu] for cpu in core) for core in HOST.cores)
    for thread in pinned:
        (cpu,) = thread.mask
        if any(cpu in cpus for holder, cpus in claims.items() if holder != thread.job):
            yield "pinned to a claimed core", thread.job
        # A claim has asked to stay on its cores.
        near = [cpu] if thread.job in claims else CORE_OF[cpu]
        if thread.is_busy and has_idle_core and sum(busy_on[each] for each in near) > 1:
            yield "confined to a busy core", thread.job


def settle(jobs):
    since, calm_looks = {}, 0
    while calm_looks < 3:
        now = time.monotonic()
        since = {trouble: since.get(trouble, now) for trouble in troubles(jobs)}
        for (name, job), begun in since.items():
            longest[name] = max(longest.get(name, 0), round(now - begun, 2))
            assert now - begun < PATIENCE, f"the job {job}, of the kind {jobs[job]}, stays {name}"
        calm_looks = 0 if since else calm_looks + 1
        time.sleep(0.05)


counts, longest, jobs = Counter(), {}, {}
try:
    for _ in range(int(steps)):
        if rng.random() < len(jobs) / (MOST_JOBS + 2) or len(jobs) == MOST_JOBS:
            kill(victim := rng.choice(list(jobs)))
            del jobs[victim]
            counts["killed"] += 1
        else:
            kind, words, busy = choose_job(MOST_BUSY - sum(busy for _, busy in jobs.values()))
            if pid := start(words):
                jobs[pid] = kind, busy
            counts[kind if pid else "refused"] += 1
        settle(jobs)
finally:
    for pid in jobs:
        kill(pid)
left = [str(cpus) for cpus in (locks.pinned(), *locks.claims().values(), *locks.waits().values()) if cpus]
print(json.dumps({"counts": counts, "longest": longest, "left": left}))
