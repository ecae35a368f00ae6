import json
import subprocess

import pytest
from support.running import OMPPLACE, ompplace

from ompplace import Error, __version__
from ompplace._options import parse_options
from ompplace.cli import main
from ompplace.cli._arguments import parse
from ompplace.cli._verbs import VERBS


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("shwo", "did you mean show?"),
        ("-n 2 show", "before any option"),
        ("show --worker 2", "did you mean --workers?"),
        ("show --tag", "an option of run"),
        ("show \u2013n 2", "typographic dash"),
        ("show -n", "needs a value"),
        ("show -n two", "'two': use a whole number"),
        ("show -n 1 -n 2", "given twice"),
        ("show -n 60000", "or fewer"),
        ("show --json=1", "takes no value"),
        ("show --cpus 3-1", "^^^"),
        ("show --cpus 60000", "CPU 60000"),
        ("show --bind \x1b[2J", "\\x1b[2J"),
        ("show --sysroot /no/such/folder", "does not exist"),
        ("show --from ray", "vllm, sglang"),
        ("run", "needs a command"),
        ("run --grace nan true", "give seconds"),
        ("run --wait true", "add --claim"),
        ("env --claim 1", "use `ompplace run --claim"),
        ("env --format yaml", "sh, file, json"),
        ("fix", "needs a process id"),
        ("tune", "needs a command"),
        ("check vllm", "not a process id"),
        ("check 99999999", "no process 99999999"),
        ("capture", "one file"),
        ("capture /no/such/folder/x.tar.gz", "cannot write"),
    ],
)
def test_wrong_calls(capsys, words, message):
    assert main(words.split()) == 2
    output, errors = capsys.readouterr()
    assert (
        not output and errors.startswith("ompplace: error: ") and message in errors and "\x1b" not in errors
    )


@pytest.mark.parametrize("verb", VERBS)
def test_help_has_every_option_and_examples(capsys, verb):
    assert main([verb, "--help"]) == 0
    text = capsys.readouterr().out
    assert all(f"{flag} " in text for flag in VERBS[verb].by_flag)
    assert "examples:" in text and max(map(len, text.splitlines())) <= 80


def test_version():
    assert ompplace("--version").stdout == f"ompplace {__version__}\n"


def test_output_that_cannot_be_written():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*OMPPLACE, "show"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "No space" in done.stderr


def test_any_letter_case_and_what_an_env_file_leaves():
    def shown(*words, **variables):
        return json.loads(ompplace("show", "--json", *words, env=variables).stdout)["plan"]["workers"][0]

    words = "--smt all --runtime none --bind worker --memory none --kind all --strategy nodes --threads keep"
    loud = [word if word.startswith("-") else f'"{word.upper()}"\r' for word in words.split()]
    assert shown(*loud) == shown(*words.split())
    assert parse_options({"runtime": "GNU"}).runtime == "gnu"
    for text in ('"0"', "0\r", "'0'\r", "False"):
        assert "OMPPLACE_HOME" not in shown(OMPPLACE_HOME=text)["env"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 90),
        ("1e2", 100),
        ("30s", 30),
        ("5m", 300),
        ("5 Min", 300),
        ("1h30m", 5400),
        (".5s\r", 0.5),
        ("250ms", 0.25),
    ],
)
def test_times_as_people_type_them(text, seconds):
    assert parse("tune", ["--budget", text]).seconds("budget", 1, 0, 1e5) == seconds


@pytest.mark.parametrize("text", ["5x", "1,5m", "m", "-5s", "nan", "1m30", "9" * 5000 + "s"])
def test_what_is_no_time_is_refused(text):
    with pytest.raises(Error, match="such as 30s"):
        parse("tune", [f"--budget={text}"]).seconds("budget", 1, 0, 1e5)
