"""Pickles with teams and the host's jobs, from release 66db8f2. tests/data/66db8f2 never changes."""

import pickle
from pathlib import Path

import pytest

STORED = pickle.loads((Path(__file__).parent / "data/66db8f2/values.pickle").read_bytes())


@pytest.mark.parametrize("name", ["host", "repair"])
def test_stored_reports_open_whole(name):
    report = pickle.loads(pickle.dumps(STORED[name]))
    assert report.to_json() == STORED["as JSON"][name]
    assert str(report) == STORED["as text"][name]
    assert [each.teams for each in report.processes] == ["ready"]


def test_the_hosts_jobs_are_there():
    assert [(job.name, job.state, job.threads) for job in STORED["host"].jobs] == [("solver", "pinned", 2)]
