"""The library's messages name its keywords, and not the command line's options."""

import pytest

from ompplace import OMPProcessManager, PlanError, place
from ompplace._keywords import in_keywords


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("--claim 2: too few; add --wait, or drop -n", "claim=2: too few; add wait=True, or drop workers="),
        ("add --threads keep --bind none", "add threads='keep' bind='none'"),
        ("--map and --near both say", "map= and near= both say"),
        ("--cpus 0-3,8 names; add --claim CORES", "cpus='0-3,8' names; add claim=CORES"),
        ("--cpus '--smt 1': use `ompplace run --claim 2`", "cpus='--smt 1': use `ompplace run --claim 2`"),
        ("the worker's --no-home and vLLM's --cpus-x", "the worker's home=False and vLLM's --cpus-x"),
    ],
)
def test_the_words(message, expected):
    assert in_keywords(message) == expected


@pytest.mark.parametrize("call", [OMPProcessManager, place])
@pytest.mark.parametrize("keywords", [{"claim": 60_000}, {"wait": True}, {"smt": 0}, {"cpus": "65000"}])
def test_no_error_names_an_option(call, keywords):
    with pytest.raises(PlanError, match=f"{min(keywords)}=") as caught:
        call(**keywords)
    assert "--" not in str(caught.value)
