"""`compare` on real commands. Where a verdict is tested, the score is a metric and no time."""

import json
import signal
import subprocess
import sys

import pytest
from support.activating import activating_environment
from support.running import OMPPLACE, need_cores, ompplace, run, wait_for

pytestmark = pytest.mark.slow
METRIC = ["--metric", r"score: (\d+)", "--budget", "1"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    need_cores(2)
    monkeypatch.chdir(tmp_path)


def scoring(alone, ours):
    return ["sh", "-c", f'[ "$OMPPLACE_ROLE" ] && echo score: {ours} || echo score: {alone}']


@pytest.mark.parametrize(
    ("ours", "more", "words"),
    [
        (300, [], "Under ompplace it was 3.00 times as good (between 2.94 and 3.06)"),
        (50, [], "it was worse, 0.50 times"),
        (50, ["--minimize"], "it was 2.00 times as good"),
        (101, [], "No difference was found"),
    ],
)
def test_the_verdict(ours, more, words):
    assert words in " ".join(ompplace("compare", *METRIC, *more, "--", *scoring(100, ours)).stdout.split())


@pytest.mark.parametrize(
    ("options", "count"), [(["-n", 2], 2), (["--copies", 3], 3), (["-n2", "--copies=2"], 4)]
)
def test_alone_is_as_many_bare_copies(options, count):
    result = json.loads(ompplace("compare", "--json", *METRIC, *options, "--", *scoring(10, 20)).stdout)
    assert (result["alone"]["metric"], result["run"]["metric"]) == pytest.approx((10 * count, 20 * count))


def test_alone_is_alone_in_an_activated_shell(tmp_path):
    words = ["sh", "-c", 'eval "$(ompplace activate)"; ompplace "$@"', "sh", "compare", "--json", *METRIC]
    done = run(*words, "--", *scoring(10, 20), env=activating_environment(tmp_path))
    assert json.loads(done.stdout)["gain"] == pytest.approx(2)


def test_each_side_has_its_own_peak_and_times():
    code = "import os; block = b'x' * (200 << 20 if 'OMPPLACE_ROLE' in os.environ else 0)"
    result = json.loads(ompplace("compare", "--json", "--budget", 1, "--", sys.executable, "-c", code).stdout)
    assert result["alone"]["peak_memory"] < 100 << 20 and 200 << 20 < result["run"]["peak_memory"] < 300 << 20
    assert len(result["alone"]["times"]) == len(result["run"]["times"]) == result["rounds"] >= 3


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            ["--", "sh", "-c", "echo broken >&2; false"],
            "with the command alone, it failed with exit status 1",
        ),
        (["--", "sh", "-c", '[ -z "$OMPPLACE_ROLE" ]'], "under ompplace, it failed"),
        (["--copies", "0", "--", "true"], "--copies '0': give a number"),
        ([], "compare needs a command"),
    ],
)
def test_what_cannot_be_compared(words, message):
    assert message in ompplace("compare", *words, status=2).stderr


def test_a_signal_ends_it_and_its_command(start, tmp_path):
    process = start(*OMPPLACE, "compare", "--", "sh", "-c", "touch begun; sleep 60", stderr=subprocess.PIPE)
    wait_for((tmp_path / "begun").exists)
    process.terminate()
    assert "measured, while the command ran alone" in process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM


def test_tune_has_as_many_bare_copies_and_no_spin_for_teams_of_one():
    words = ["tune", "--json", *METRIC[:2], "--budget", 3, "-n", 2, "--threads", 1, "--", *scoring(10, 20)]
    result = json.loads(ompplace(*words).stdout)
    assert (result["baseline"]["workers"], result["baseline"]["score"]) == (2, pytest.approx(20))
    assert not [each for each in result["trials"] if "--spin" in each["options"]]


def test_tunes_first_run_may_outlast_a_small_budget():
    assert "larger --budget" in ompplace("tune", "--budget", 1, "--", "sleep", 1.5).stdout
