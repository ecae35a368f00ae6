import gzip
import io
import os
import shutil
import socket
import tarfile
import tracemalloc

import pytest
from support.machines import FOUR_GPUS, TWO_SOCKETS, write_files
from support.running import OMPPLACE, ROOT, ompplace, run, show

from ompplace import OMPProcessManager, Topology, TopologyError

ODD = TWO_SOCKETS + "node-ids 0 8\noffline 9\nallowed 1-14\nmems 0\nisolated 7\nquota 5.5\natoms 6-7,14-15\n"
ODD += "device 0000:3b:00.0 8 gpu\ndevice 0000:5e:00.0 0 eth0"


def machine_and_plan(*words):
    whole = show(*words)
    del whole["machine"]["claims"], whole["machine"]["pinned"]
    env = whole["plan"]["workers"][0]["env"]
    env["OMPPLACE_LAUNCH"] = env["OMPPLACE_LAUNCH"].replace("any_cores=1@", "")  # A capture's plan is fixed.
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
    old = (ROOT / "tests/data/format-1.tar.gz").read_bytes()
    path.write_bytes(old)
    done = ompplace(
        "capture", path, status=2, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
    )
    assert "cannot write" in done.stderr
    assert (path.read_bytes(), os.listdir(tmp_path)) == (old, ["old.tar.gz"])


def test_only_a_capture_or_an_empty_file_is_replaced(tmp_path):
    path, earlier = tmp_path / "file", (ROOT / "tests/data/format-1.tar.gz").read_bytes()
    for content in (b"", earlier, earlier[:400]):
        path.write_bytes(content)
        ompplace("capture", path)
        assert Topology.read(path).cores == Topology.read().cores
    for content in (b"notes", gzip.compress(b"notes"), packed({"backup/notes": b""})):
        path.write_bytes(content)
        assert "is no capture" in ompplace("capture", path, status=2).stderr and path.read_bytes() == content


def packed(files):
    plain = io.BytesIO()
    with tarfile.open(fileobj=plain, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return gzip.compress(plain.getvalue())


def with_dot_files(files):
    beside = {"/._".join(name.rsplit("/", depth)[:2]): b"\0\5\26\7" for name in files for depth in (1, 2)}
    return {**files, **beside, "._machine": b"", ".DS_Store": b"", "__MACOSX/machine/._sys": b""}


CHANGES = {
    "top folders": lambda files: {f"bug/report/{name}": content for name, content in files.items()},
    "a note beside it": lambda files: {**files, "README": b"ours"},
    "dot-files": with_dot_files,
    "CRLF": lambda files: {name: content.replace(b"\n", b"\r\n") for name, content in files.items()},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_capture_that_has_been_through_other_hands(tree, tmp_path, change):
    root = tree(
        f"{FOUR_GPUS}\ndriver nvidia\ngranted 1\nquota 2.5\nallowed 1-14\n"
        "capacity 512:0-3,8-11 1024:4-7,12-15"
    )
    ompplace("capture", "--sysroot", root, tmp_path / "clean")
    with tarfile.open(tmp_path / "clean") as archive:
        files = CHANGES[change](
            {each.name: archive.extractfile(each).read() for each in archive if each.isfile()}
        )
    (tmp_path / "packed").write_bytes(packed(files))
    for name, content in files.items():
        (tmp_path / "folder" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "folder" / name).write_bytes(content)
    clean = Topology.read(root)
    for topology in (Topology.read(tmp_path / "packed"), Topology.read(tmp_path / "folder")):
        assert topology == clean and topology.l3 and topology.efficiency
        assert [(d.address, [g.is_granted for g in d.gpus]) for d in topology.devices] == [
            (d.address, [g.is_granted for g in d.gpus]) for d in clean.devices
        ]


def test_a_zip_is_named(tree, tmp_path):
    with pytest.raises(TopologyError, match="is a zip file; unzip it"):
        Topology.read(shutil.make_archive(tmp_path / "machine", "zip", tree(TWO_SOCKETS)))


def test_memory_follows_the_size_of_the_archive(tmp_path):
    (tmp_path / "deep").write_bytes(packed({"a/" * 30000 + "file": b""}))
    tracemalloc.start()
    try:
        Topology.read(ROOT / "tests/data/format-1.tar.gz")
        with pytest.raises(TopologyError, match="path past the limit"):
            Topology.read(tmp_path / "deep")
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_too_little_memory_is_an_error(tmp_path):
    (tmp_path / "large").write_bytes(gzip.compress(bytes(1 << 20)) * 250)
    limited = ["sh", "-c", 'ulimit -v 250000; exec "$@"', "sh", *OMPPLACE, "show", "--sysroot"]
    run(*limited, ROOT / "tests/data/format-1.tar.gz")
    assert "too little memory" in run(*limited, tmp_path / "large", status=2).stderr
