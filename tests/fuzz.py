"""Feeds mutated masks, sysfs trees, ELF files and RECORDs to the compiled parsers. `.ci/fuzz` runs it under
AddressSanitizer and UBSan.

    python tests/fuzz.py INPUTS [SEED]
"""

import random
import sys
import tempfile
import time
from pathlib import Path

from support.machines import TWO_SOCKETS, write_machine
from support.promises import check_promises

from ompplace import Error, Topology, _elf, parse_mask
from ompplace._options import Options
from ompplace._planning.planner import make_plan

MASKS = [
    b"0-3,8",
    b"0-65535:2/4",
    b"0xff,,0x1",
    b"{0:4}:8:-4,{9}",
    b"0-7,^3",
    b"ffffffff,00000001",
    b"[1, 2]",
]
PIECES = [
    *(bytes([byte]) for byte in b"-,:/^{}x \n\0\xff"),
    b"65535",
    b"65536",
    b"4294967296",
    b"9" * 30,
    b"0",
]
RECORD = b'a/b.so,sha256=x,1\n"c,d/libgomp.so.1",,\n../../bin/e,,\r\nf.py,,'


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 5])):
        at = rng.randrange(len(data) + 1)
        piece = rng.choice(
            [b"", rng.choice(PIECES), rng.randbytes(1), data[rng.randrange(at + 1) : at][:200]]
        )
        data[at : at + rng.choice([0, 1, 1, 4, len(data)])] = piece * rng.choice([1] * 40 + [9, 3000])
    return bytes(data)


def fuzz_mask(rng):
    try:
        cpus = parse_mask(
            mutate(rng, rng.choice(MASKS)).decode(errors="surrogateescape"), hex=rng.random() < 0.2
        )
    except ValueError:
        return
    assert parse_mask(str(cpus)) == parse_mask(cpus.hex()) == parse_mask(cpus.places(wide_first=True)) == cpus


def fuzz_sysfs(rng, root, files):
    originals = {path: path.read_bytes() for path in rng.sample(files, rng.choice([1, 3, 20]))}
    for path, content in originals.items():
        path.write_bytes(mutate(rng, content))
    try:
        topology = Topology.read(root)
        assert sorted(cpu for core in topology.cores for cpu in core) == list(topology.online)
        plan = make_plan(topology, Options(workers=rng.randint(1, 5)))
        # A core that a damaged file lays across two nodes cannot keep the promise about nodes.
        if all(
            core <= node.cpus or not core & node.cpus
            for core in topology.cores[:64]
            for node in topology.nodes
        ):
            check_promises(topology, plan, whole=False)
    except Error:
        pass
    finally:
        for path, content in originals.items():
            path.write_bytes(content)


def fuzz_elf(rng, path, original):
    data = bytearray(original)
    for _ in range(rng.choice([1, 4, 30])):
        data[rng.randrange(rng.choice([600, 4000, len(data)]))] = rng.choice(
            [0, 1, 0x7F, 0xFF, rng.randrange(256)]
        )
    path.write_bytes(data[: rng.choice([len(data)] * 4 + [rng.randrange(len(data))])])
    try:
        elf = _elf.read_elf(str(path))
        if elf:
            elf.symbols(rng.random() < 0.5)
            elf.slots()
    except ValueError:
        pass
    _elf.scan_record(mutate(rng, RECORD))


def main(inputs, seed=0):
    rng, begun = random.Random(seed), time.monotonic()
    library = Path(_elf.__file__).with_name("ompplace-worker.so").read_bytes()
    with tempfile.TemporaryDirectory() as folder:
        styles = ("", "style hex", "books 2\ncapacity 500:0-3,8-11 1000:4-7,12-15")
        roots = [write_machine(f"{folder}/{at}", f"{TWO_SOCKETS}quota 9\n{s}") for at, s in enumerate(styles)]
        trees = [(root, sorted(path for path in root.rglob("*") if path.is_file())) for root in roots]
        for number in range(inputs):
            if number % 20 == 0:
                fuzz_sysfs(rng, *rng.choice(trees))
            elif number % 20 == 1:
                fuzz_elf(rng, Path(folder, "library.so"), library)
            else:
                fuzz_mask(rng)
    each = inputs // 20
    print(f"{inputs - 2 * each} masks, {each} trees and {each} ELF files in {time.monotonic() - begun:.0f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
