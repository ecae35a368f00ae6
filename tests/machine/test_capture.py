import gzip
import io
import os
import socket
import tarfile

import pytest
from support.machines import TWO_SOCKETS, write_files
from support.running import ROOT, ompplace, show

from ompplace import OMPProcessManager, Topology, TopologyError

ODD = TWO_SOCKETS + "node-ids 0 8\noffline 9\nallowed 1-14\nmems 0\nisolated 7\nquota 5.5\natoms 6-7,14-15\n"
ODD += "device 0000:3b:00.0 8 gpu\ndevice 0000:5e:00.0 0 eth0"


def machine_and_plan(*words):
    whole = show(*words)
    whole["machine"].pop("claims")
    return whole["machine"], whole["plan"]


@pytest.mark.live
def test_this_machine_replays(tmp_path):
    path = tmp_path / "machine.tar.gz"
    ompplace("capture", path)
    assert machine_and_plan("--sysroot", path) == machine_and_plan()
    assert len(socket.gethostname()) < 6 or socket.gethostname().encode() not in gzip.decompress(
        path.read_bytes()
    )


def test_limits_and_devices_replay_without_names(tree, tmp_path):
    root, path = tree(ODD), tmp_path / "odd.tar.gz"
    write_files(root, {"proc/self/cgroup": "0::/pod/alices-job"})
    ompplace("capture", "--sysroot", root, path)
    assert Topology.read(path) == Topology.read(root)
    assert machine_and_plan("--sysroot", path, "--near", "gpu:0,eth0") == machine_and_plan(
        "--sysroot", root, "--near", "gpu:0,eth0"
    )
    assert b"alice" not in gzip.decompress(path.read_bytes()) and path.stat().st_size < 5000


def test_format_1_still_opens(machine):
    stored = Topology.read(ROOT / "tests/data/format-1.tar.gz")
    assert stored == machine(ODD) and stored.devices == machine(ODD).devices
    assert [str(p.cpus) for p in OMPProcessManager(2, topology=stored).plan] == ["1-3,8,10-11", "4-6,12-14"]


def test_real_machines_replay(reference, tmp_path):
    from ompplace._machine.capture import capture

    for name in ("nvidiagpunumanodes.tar.bz2", "s390-lpar-drawer.tar.gz", "32amd64-4s2n4c-cgroup2.tar.bz2"):
        capture(str(tmp_path / "copy"), str(reference / "machines" / name))
        assert Topology.read(tmp_path / "copy") == Topology.read(reference / "machines" / name)


def test_newer_format_is_refused(tree):
    root = tree(TWO_SOCKETS)
    write_files(root, {"ompplace-capture.json": '{"format": 2}'})
    with pytest.raises(TopologyError, match=r"format 2.*upgrade"):
        Topology.read(root)


@pytest.mark.parametrize("compress", [gzip.compress, bytes])
def test_truncated_archive(tmp_path, compress):
    plain = gzip.decompress((ROOT / "tests/data/format-1.tar.gz").read_bytes())
    whole = compress(plain.rstrip(b"\0") + bytes(1024))
    for size in (0, 10, 1024, len(whole) // 2, len(whole) - 1024 if compress is bytes else len(whole) - 1):
        (tmp_path / "cut").write_bytes(whole[:size])
        with pytest.raises(TopologyError, match="cut off"):
            Topology.read(tmp_path / "cut")


def test_archives_past_the_limits(tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(33 << 20)
    (tmp_path / "swelling").write_bytes(gzip.compress(bytes(1 << 20)) * 257)
    for name in ("large", "swelling"):
        with pytest.raises(TopologyError, match="limit"):
            Topology.read(tmp_path / name)


def test_archive_of_something_else(tmp_path):
    with tarfile.open(tmp_path / "notes.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("notes.txt"), io.BytesIO())
    with pytest.raises(TopologyError, match="not a machine"):
        Topology.read(tmp_path / "notes.tar")


def test_failed_write_keeps_the_old_file(tmp_path):
    import resource

    path = tmp_path / "old.tar.gz"
    path.write_text("precious")
    done = ompplace(
        "capture", path, status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    )
    assert "cannot write" in done.stderr
    assert (path.read_text(), os.listdir(tmp_path)) == ("precious", ["old.tar.gz"])
