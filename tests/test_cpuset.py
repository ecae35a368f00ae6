import copy
import doctest
import operator
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.machines import as_hex, as_list

from ompplace import CpuSet, _cpuset, _mask, parse_mask

EDGES = [edge + step for edge in (0, 32, 64, 128, 1024, 8192, 65535) for step in (-1, 0, 1)]
cpu = st.sampled_from([edge for edge in EDGES if 0 <= edge < 65536]) | st.integers(0, 200)
run = st.builds(
    lambda first, size, step: range(first, first + size, step), cpu, st.integers(0, 200), st.integers(1, 3)
)
sets = st.builds(
    lambda single, runs: frozenset(cpu for cpu in single.union(*runs) if cpu < 65536),
    st.frozensets(cpu),
    st.lists(run, max_size=3),
)


@given(sets, sets)
def test_operators_match_frozenset(a, b):
    for name in ("and_", "or_", "sub", "xor", "eq", "ne", "lt", "le", "gt", "ge"):
        apply = getattr(operator, name)
        for left, right in ((CpuSet(a), CpuSet(b)), (CpuSet(a), b), (a, CpuSet(b)), (CpuSet(a), set(b))):
            result, expected = apply(left, right), apply(a, b)
            assert (result if isinstance(result, bool) else set(result)) == expected


@given(sets, sets)
def test_methods_match_frozenset(a, b):
    names = "union intersection difference symmetric_difference isdisjoint issubset issuperset"
    for name in names.split():
        assert getattr(CpuSet(a), name)(list(b)) == getattr(a, name)(b)


@given(sets)
def test_is_a_value(a):
    cpus = CpuSet(a)
    assert (list(cpus), len(cpus), bool(cpus), hash(cpus)) == (sorted(a), len(a), bool(a), hash(a))
    assert all((edge in cpus) == (edge in a) for edge in EDGES)
    assert pickle.loads(pickle.dumps(cpus)) == copy.deepcopy(cpus) == cpus


@given(sets)
def test_every_format_parses_back(a):
    cpus = CpuSet(a)
    assert str(cpus) == as_list(a)
    assert int(cpus.hex(), 16) == sum(1 << cpu for cpu in a)
    for text in (str(cpus), cpus.hex(), cpus.places(), cpus.places(wide_first=True)):
        assert parse_mask(text) == a
    assert parse_mask(cpus.hex(kernel=True), hex=True) == a
    assert parse_mask(as_hex(a, 65536), hex=True) == a


def test_numpy_view():
    assert CpuSet([0, 2]).to_numpy().tolist() == [True, False, True]
    assert CpuSet([1]).to_numpy(3).tolist() == [False, True, False]


@pytest.mark.parametrize("members", [[-1], [65536], [1 << 70], ["1"], [1.5]])
def test_refuses_what_is_no_cpu(members):
    with pytest.raises((ValueError, TypeError)):
        CpuSet(members)
    assert members[0] not in CpuSet(range(65536))


@pytest.mark.parametrize("module", [_cpuset, _mask])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed
