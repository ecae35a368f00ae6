import pytest
from support.checking import filled_in, findings
from support.running import kill_tree, need_cores, run


@pytest.fixture(autouse=True)
def two_cores():
    need_cores(2)


@pytest.fixture
def provoke(start):
    def provoke(code, *victims, severity="fault", env=None, ready=1, **keywords):
        """Expect the finding, apply its fix in the environment that caused it, and expect it gone."""
        found = findings(*victims)
        assert code in found and found[code].severity == severity, found
        finding = found[code]
        if finding.restart:
            assert {each.fix for each in found.values() if each.restart} == {finding.fix}
            line = filled_in(finding)
            for victim in victims:
                kill_tree(victim)
            victims = [start("sh", "-c", line, env=env, ready=ready, **keywords)]
        else:
            run("sh", "-c", finding.fix)
        after = findings(*victims)
        assert code not in after and all(each.severity == "advice" for each in after.values()), after
        return finding

    return provoke
