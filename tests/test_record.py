import pytest

from ompplace import CpuSet, Launcher, Node


class Rank(Launcher):
    pass


class NamedRank(Rank):
    host: str = ""


def test_unknown_and_missing_fields_are_refused():
    with pytest.raises(TypeError, match="Node has no field 'memroy'"):
        Node(id=0, cpus=CpuSet(), memroy=1, memory=1, distances=())
    with pytest.raises(TypeError, match="Launcher needs the field 'size'"):
        Launcher(name="Slurm", rank=0)


def test_a_subclass_has_its_bases_fields():
    first, second = (Rank(name="Slurm", rank=rank, size=2) for rank in range(2))
    assert first != second and first == Rank(name="Slurm", rank=0, size=2)
    named = NamedRank(name="Slurm", rank=0, size=2, host="a")
    assert repr(named) == "NamedRank(name='Slurm', rank=0, size=2, host='a')"
    assert named != NamedRank(name="Slurm", rank=1, size=2, host="a") and named != first != named
