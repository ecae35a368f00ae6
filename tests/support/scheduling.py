"""A pytest plugin that keeps tests which would disturb each other apart, and shortens a guest's run."""

import fcntl
from pathlib import Path

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--first-cases-and",
        metavar="FILE",
        help="run only the first case of each parametrised test, and the cases whose ids the file lists",
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: bool(item.get_closest_marker("alone")))
    if listed := config.getoption("--first-cases-and"):
        wanted = set(Path(listed).read_text().splitlines())
        wanted.update({item.nodeid.partition("[")[0]: item.nodeid for item in reversed(items)}.values())
        config.hook.pytest_deselected(items=[item for item in items if item.nodeid not in wanted])
        items[:] = [item for item in items if item.nodeid in wanted]


@pytest.hookimpl(hookwrapper=True, tryfirst=True)  # the old style, for Debian's pytest in .ci/aarch64
def pytest_runtest_protocol(item):
    if not hasattr(item.config, "workerinput"):
        yield
        return
    with open(Path(item.config.option.basetemp).parent / "turns", "a+") as turns:
        fcntl.lockf(turns, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        yield
