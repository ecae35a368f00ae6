"""What ompplace does on any system, also where it cannot pin."""

import sys

import pytest
from support.running import need_cores, ompplace

from ompplace import OMPProcessManager, _protocol
from ompplace._options import options_as_text, options_from_text, parse_options

SAY = "import os; os.write(1, '{OMPPLACE_RANK}:{OMP_NUM_THREADS} '.format(**os.environ).encode())"


def test_each_worker_gets_its_rank_and_its_count():
    need_cores(2)
    done = ompplace("run", "-n", 2, "--threads", 1, "--", sys.executable, "-c", SAY)
    assert sorted(done.stdout.split()) == ["0:1", "1:1"]


def test_the_status_is_that_of_the_worker_that_failed():
    need_cores(2)
    ompplace("run", "-n", 2, "--", sys.executable, "-c", "raise SystemExit(7)", status=7)


@pytest.mark.filterwarnings("ignore::ompplace.PlacementWarning")
def test_the_manager_starts_a_worker():
    with OMPProcessManager(threads=1) as manager:
        assert manager.popen(0, [sys.executable, "-c", SAY], stdout=-1).communicate()[0] == b"0:1 "


def test_a_claim_on_a_stored_machine_takes_the_smallest_group_that_fits(machine):
    with pytest.warns(match="holds no core"):
        manager = OMPProcessManager(topology=machine("cores 16 x 1\nnodes 2\nl3 4"), cpus="0-13", claim=2)
    assert str(manager.plan[0].cpus) == "12-13"


@pytest.mark.parametrize("path", ["/a/libgomp.so", "/a@b%c^d!e;f=g h/libgomp.so", "/ends/in@", "/new\nline"])
def test_any_path_survives_in_the_launchs_record(path):
    options = parse_options({"runtime": path, "map": "0|1"})
    fields = {"options": options_as_text(options), "program": path}
    assert _protocol.launch_in({_protocol.LAUNCH: _protocol.packed(fields) + "\r"}) == fields
    assert options_from_text(fields["options"]) == options
