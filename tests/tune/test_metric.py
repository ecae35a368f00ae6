"""Numbers as programs really print them."""

import pytest

from ompplace._tune.metric import MetricError, compile_metric, last_reading, refuse_other_unit

# However the pattern cuts the number, the whole of it is read.
PATTERNS = [r"([0-9.]+) tok/s", r"rate: ([0-9.]+)", r"(\S+) tok/s", r".*(\d) tok/s", r"\d tok/s"]


def read(pattern, output):
    return last_reading(compile_metric(pattern), output)


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("1234.5", 1234.5),
        ("1,234.5", 1234.5),
        ("1,234,567", 1234567),
        ("1_234.5", 1234.5),
        ("1'234.5", 1234.5),
        ("1\u202f234.5", 1234.5),
        ("1.2e+03", 1200),
        ("1.E-3", 0.001),
        (".5", 0.5),
        ("1:02.5", 62.5),
        ("1:00:02", 3602),
    ],
)
def test_the_whole_number(text, number):
    assert {read(pattern, f"rate: 7 tok/s\nrate: {text} tok/s\ndone").value for pattern in PATTERNS} == {
        number
    }


@pytest.mark.parametrize(
    "text", ["12,5", "0,950", "1.234,5", "1.234.567", "1234,567", "12,34,567", "1h2", "1:99"]
)
def test_or_a_refusal_that_quotes_the_line(text):
    for pattern in PATTERNS:
        with pytest.raises(MetricError, match=f"'rate: {text} tok/s'"):
            read(pattern, f"before\nrate: {text} tok/s\nafter")


@pytest.mark.parametrize(
    ("pattern", "output", "number"),
    [
        (r"([0-9.]+)s", "real\t1m2.5s", 62.5),
        (r"took ([0-9.]+)", "took 1h0m2s", 3602),
        (r"took ([0-9.]+)", "took 1min 3s", 63),
        (r"took (.*)", "took 1 h 2 m 3 s", 3723),
        (r"tokens/s: ([0-9.]+)", "tokens/s: 1.2e3.", 1200),
        (r"tokens/s: (\S+)", "tokens/s: 7\ntokens/s: n/a", 7),
        (r"[0-9.]+it/s", "3/10 [00:01, 4.50it/s]", 4.5),
        (r"^(fast|slow): (\d+)$", "fast: 3\nslow: 4\n", 4),
        (r"p99=\d+", "p99=12 ms", 12),
        (r"p99:(\d+)", "p99:12", 12),
        (r"^\d+,([0-9.]+),", "12,345.6,7", 345.6),
        (r"([0-9.]+)$", "loss -2.5", -2.5),
        (r"([0-9.]+)$", "run-2.5", 2.5),
        (r"(x)?done (\d+)", "done 3", 3),
    ],
)
def test_which_number(pattern, output, number):
    assert read(pattern, output).value == number


@pytest.mark.parametrize("text", ["1 234.5", "2 minutes 10 seconds"])
def test_a_group_with_several_numbers_is_refused(text):
    with pytest.raises(MetricError, match=f"'took {text}'"):
        read("took (.*)", f"took {text}")


def test_a_match_without_a_number():
    assert read("tokens/s", "tokens/s: 1") is None


@pytest.mark.parametrize(
    "texts", [("950ms", "1.2s"), ("950", "1.2k"), ("1.5it/s", "1.2s/it"), ("9 MB/s", "1 GB/s")]
)
def test_units_must_stay_the_same(texts):
    first, later = (read(r"= ([0-9.]+)", f"x = {text}") for text in texts)
    refuse_other_unit(first, first)
    with pytest.raises(MetricError, match=texts[1]):
        refuse_other_unit(first, later)
