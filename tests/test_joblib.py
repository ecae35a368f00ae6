import os
import time

import pytest
from support.running import HOST, need_cores

from ompplace import OMPProcessManager, PlacementWarning

joblib = pytest.importorskip("joblib")
pytest.importorskip("ompplace.joblib")


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


def places(n_jobs=2, **keywords):
    def where():
        time.sleep(0.05)
        return os.getpid(), (int(os.environ["OMPPLACE_RANK"]), frozenset(os.sched_getaffinity(0)))

    found = {}
    with joblib.parallel_config(backend="ompplace", **keywords):
        for _ in range(100):  # until the slower worker has started too
            found.update(joblib.Parallel(n_jobs, batch_size=1)(joblib.delayed(where)() for _ in range(6)))
            if len(found) >= n_jobs:
                return found


def test_workers_are_placed_and_kept():
    before, found = dict(os.environ), places()
    assert sorted(found.values()) == [(p.rank, p.cpus) for p in OMPProcessManager(2).plan]
    assert places() == found and dict(os.environ) == before


@pytest.mark.slow
def test_a_worker_that_timed_out_is_replaced_in_its_place():
    first = places(idle_worker_timeout=1)
    time.sleep(2)
    second = places(idle_worker_timeout=1)
    assert first.keys().isdisjoint(second) and sorted(first.values()) == sorted(second.values())


def test_more_jobs_than_cpus():
    if len(HOST.allowed) > 8:
        pytest.skip("would start too many workers")
    with pytest.warns(PlacementWarning, match="workers share"):
        assert len(places(len(HOST.allowed) + 1)) == len(HOST.allowed) + 1


@pytest.mark.slow
def test_errors_nesting_and_memmaps_as_with_loky():
    import numpy

    def nested(array):
        inner = joblib.Parallel(2)
        return (
            type(array).__name__,
            type(inner._backend).__name__,
            inner(joblib.delayed(abs)(-n) for n in range(3)),
        )

    def outcomes():
        with pytest.raises(ZeroDivisionError):
            joblib.Parallel(2)(joblib.delayed(divmod)(1, n) for n in range(4))
        with pytest.raises(Exception, match="unexpectedly terminated"):
            joblib.Parallel(2)(joblib.delayed(os._exit)(1) for _ in range(2))
        return list(
            joblib.Parallel(2, return_as="generator")(joblib.delayed(nested)(numpy.ones(10**6)) for _ in "ab")
        )

    with joblib.parallel_config(backend="ompplace"):
        placed = outcomes()
    assert placed == outcomes()


@pytest.mark.slow
def test_grid_search():
    pytest.importorskip("sklearn")
    from sklearn.datasets import make_classification
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV

    def scoring(model, x, y):
        return {"score": model.score(x, y), "cpus": len(os.sched_getaffinity(0))}

    data = make_classification(200, random_state=0)
    search = GridSearchCV(LogisticRegression(), {"C": [0.01, 1]}, scoring=scoring, refit=False, cv=2)
    serial = search.fit(*data).cv_results_
    with joblib.parallel_config(backend="ompplace", n_jobs=2):
        placed = search.fit(*data).cv_results_
    assert list(placed["mean_test_score"]) == list(serial["mean_test_score"])
    assert max(placed["mean_test_cpus"]) < len(HOST.allowed)
