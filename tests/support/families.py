"""Holds what workers say of themselves (programs/family.py) against a plan."""

import os

import psutil

from support.running import planned_masks


def expected(parent):
    """What `where` should say in each worker of a parent."""
    return [
        {
            "child": str(child.rank),
            "children": str(len(parent.children)),
            "rank": str(parent.rank),
            "cpus": str(child.cpus),
            "mask": list(child.cpus),
            "policy": "default" if child.memory == "none" else f"{child.memory}:{child.memory_nodes[0]}",
            "team": planned_masks(child),
        }
        for child in parent.children
    ]


def found(reports):
    ordered = sorted(reports, key=lambda report: (report["rank"], report["child"] or ""))
    return [{key: value for key, value in report.items() if key != "pid"} for report in ordered]


def assert_apart(reports, parent):
    """Each worker has a placement of its own, but for one that may float."""
    placed = found([report for report in reports if report["child"] is not None])
    floating = [report["mask"] for report in reports if report["child"] is None]
    assert placed == [each for each in expected(parent) if each in placed]
    assert len(reports) == len(parent.children) and floating in ([], [list(parent.cpus)])


def cpus_of(pid):
    """Where any thread of a process may run. None if one has just ended."""
    try:
        return set().union(*(os.sched_getaffinity(thread.id) for thread in psutil.Process(pid).threads()))
    except (ProcessLookupError, psutil.NoSuchProcess):
        return None


def are_placed(pids, parent):
    masks = [cpus_of(pid) or set() for pid in pids]
    return sorted(map(sorted, masks)) == sorted(list(child.cpus) for child in parent.children)
