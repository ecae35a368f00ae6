"""`run --report`, OMPPLACE_REPORT and `ompplace report`, and the times of OMPPLACE_DEBUG."""

import json
import re
import resource
import socket
import subprocess
import sys

import pytest
from support.activating import account_in, kinds_in
from support.running import HOST, OMPPLACE, PROGRAMS, need_cores, ompplace, run, wait_for

from ompplace._check.account import account_of
from ompplace._check.records import ProcessRecord


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def test_the_output_and_the_status_stay_and_nothing_was_to_do():
    done = ompplace("run", "--report", "--", "sh", "-c", "echo out; exit 7", status=7)
    assert done.stdout == "out\n" and "had nothing to do" in done.stderr


def test_a_shared_pool_and_a_fork_are_reported_without_the_arguments(native, tmp_path):
    code = """
import os, teams
libraries = [teams.load(name) for name in ("renamed", "gnu")]
for library in libraries:
    library.team_masks()
os.waitpid(os.fork() or (libraries[0].team_masks(), os._exit(0)), 0)
"""
    log, python = tmp_path / "log", native.python("gnu", "renamed")
    words = ["run", "--report", "--", python, "-c", code, "--password=secret"]
    text = " ".join(ompplace(*words, cwd=PROGRAMS, env={"OMPPLACE_REPORT": log}).stderr.split())
    assert "pools one, which they shared" in text and "let a fork start a team" in text
    parent, fork = kinds_in(log)
    assert (parent["cures"], fork["cures"]) == ({"shared-pool": 1}, {"fork": 1}) and fork["is_fork"]
    assert parent["team_sizes"] == [len(HOST.allowed)] and len(parent["runtimes"]) == 2
    assert "secret" not in log.read_text() and "teams" not in log.read_text()


def test_a_team_of_one_is_reported(native):
    assert "of one thread each" in ompplace("run", "--report", "--threads", 1, "--", native.program()).stderr


@pytest.mark.live
@pytest.mark.alone
def test_a_killed_process_has_left_its_record(native, start, tmp_path):
    log = tmp_path / "log"
    words = [*OMPPLACE, "run", "--", native.program(), "regions"]
    team = start(*words, env={"OMPPLACE_REPORT": log}, ready=1)
    wait_for(lambda: re.search(r'"pinned":\d{3}', log.read_text()), pause=0.5)
    team.kill()
    team.wait()
    (kind,) = kinds_in(log)
    assert kind["busy_seconds"] >= 0.1 and kind["pinned"] > 0 and 0 <= kind["waited"] < 1


@pytest.mark.slow
@pytest.mark.alone
def test_a_pool_that_crowds_itself_is_told_of_children(native):
    script = f"for n in 1 2; do timeout --foreground 3 {native.program()} regions & done; wait"
    text = ompplace("run", "--report", "--", "sh", "-c", script).stderr
    assert "run --children 2 -- YOUR_COMMAND" in text and ", gave way for" in " ".join(text.split())


def record(pid, **more):
    fields = dict.fromkeys(ProcessRecord.__annotations__, 0) | {"pid": pid, "group": 1, "program": "python"}
    fields |= {"options": "", "cpus": "0-15", "runtimes": ["/libgomp.so.1"], "cures": [], "sizes": [16]}
    fields |= {"end": 9000, "busy_until": 9000, "threads": 16, "primaries": 1, "observed": 900, "ran": 300}
    return ProcessRecord(**fields | {"waited": 600, "giving_way": 9000, "user": 9000} | more)


@pytest.mark.parametrize(
    ("records", "line"),
    [
        ([record(pid) for pid in (100, 200, 300)], "run --children 3 -- YOUR_COMMAND"),
        ([record(100, threads=48, primaries=3)], "run --threads 2 -- YOUR_COMMAND"),
        (
            [record(100, ran=900, waited=0, kernel=9000, faults=10**6)],
            "run --allocator tcmalloc -- YOUR_COMMAND",
        ),
        ([record(100), record(200, busy_from=9500, busy_until=9900, waited=0)], None),
        ([record(100, ran=900, waited=0)], None),
        ([record(pid, cpus="0-999") for pid in (100, 200)], None),
    ],
)
def test_the_advice(machine, records, line):
    advice = account_of(records, 0, machine("cores 8 x 2 apart")).advice
    assert (advice and advice.line.rpartition("ompplace ")[2]) == line


def test_a_file_that_cannot_grow_harms_no_job(native, tmp_path):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    for path, more in (("/dev/full", {}), (tmp_path / "log", {"preexec_fn": limit})):
        done = ompplace("run", "--", native.program(), env={"OMPPLACE_REPORT": path}, **more)
        assert json.loads(done.stdout)["teams"] and not done.stderr


def test_a_damaged_file(native, tmp_path):
    log = tmp_path / "log"
    ompplace("run", "--", native.program(), env={"OMPPLACE_REPORT": log})
    whole, before = log.read_text(), account_in(log)
    last = whole.splitlines()[-1]
    odd = [last[:100], last.replace('"sizes":[', '"sizes":["x",'), "[]", "\udcff"]
    log.write_text("\ufeff" + "\r\n".join([*whole.splitlines(), *odd]), errors="surrogateescape")
    assert account_in(log) == before | {"damaged_lines": len(odd)}
    assert "holds no record" in ompplace("report", sys.executable, status=2).stderr
    assert "there is no file" in ompplace("report", tmp_path / "missing", status=2).stderr


def test_the_debug_log_reaches_a_socket_with_times(native, start):
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile() as lines:
        words = [*OMPPLACE, "run", "--", native.program(), "regions"]  # The watcher logs its pins.
        start(*words, env={"OMPPLACE_DEBUG": "/dev/stderr"}, stderr=theirs, stdout=subprocess.DEVNULL)
        ours.settimeout(30)
        line = next(line for line in lines if re.search(r"has \d+ places|crowded", line))
    assert re.match(r"\d\d:\d\d:\d\d\.\d{3}Z \d+/\d+ ", line)


def test_a_relative_name_holds_for_what_the_program_starts(native, tmp_path):
    (tmp_path / "below").mkdir()
    script = f"cd below && {native.program()}"
    run(*OMPPLACE, "run", "--", "env", "OMPPLACE_REPORT=log", "sh", "-c", script, cwd=tmp_path)
    assert kinds_in(tmp_path / "log")
