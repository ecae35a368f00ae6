"""`help()` must be enough to use each public name, so its examples are run."""

import doctest
import inspect
import sys

import pytest
from support.running import need_cores, run

import ompplace
from ompplace import ray
from ompplace._options import DECLARED

PUBLIC = {name: getattr(ompplace, name) for name in ompplace.__all__} | {"options": ray.options}
WITH_EXAMPLES = [name for name in PUBLIC if not name.endswith(("Error", "Warning"))]
RUN_EXAMPLES = """
import doctest, os, sys
import ompplace, ompplace.ray

names = {"os": os, "options": ompplace.ray.options, **{n: getattr(ompplace, n) for n in ompplace.__all__}}
kind, runner = names[sys.argv[1]], doctest.DocTestRunner()
members = [getattr(kind, name) for name in dir(kind) if not name.startswith("_")]
for each in [kind, *filter(callable, members)]:
    runner.run(doctest.DocTestParser().get_doctest(each.__doc__ or "", names, str(each), None, 0))
sys.exit(runner.failures or not runner.tries)
"""


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_and_method_is_described(name):
    kind = PUBLIC[name]
    members = inspect.getmembers(kind, inspect.isfunction) if inspect.isclass(kind) else []
    ours = [each for key, each in members if key[0] != "_" and each.__module__.startswith("ompplace")]
    assert [each for each in [kind, *ours] if not each.__doc__] == []
    if inspect.isfunction(kind):
        assert [each for each in inspect.signature(kind).parameters if f"{each}: " not in kind.__doc__] == []
    assert name not in WITH_EXAMPLES or doctest.DocTestParser().get_examples(kind.__doc__)


def test_the_manager_describes_every_option():
    assert [name for name in DECLARED if f"    {name}: " not in ompplace.OMPProcessManager.__doc__] == []


@pytest.mark.alone
@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_EXAMPLES)
def test_examples(name, tmp_path):
    need_cores(2)
    run(sys.executable, "-c", RUN_EXAMPLES, name, cwd=tmp_path)
