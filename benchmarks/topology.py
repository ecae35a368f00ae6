"""Reading and planning made-up servers, beside hwloc, lscpu and the floor."""

import shutil
import subprocess
import sys
from pathlib import Path

from support.machines import SERVER_768, write_machine

from benchmarks.measure import Settings, command, compare, interleave, load_peers, skipped, timed, verdict
from benchmarks.release import compare_statements
from ompplace import OMPProcessManager, Topology

SERVER_8192 = "cores 4096 x 2 apart\nsockets 8\nnodes 32\nl3 512"
PEAK = """
import sys, ompplace
[p.places for p in ompplace.OMPProcessManager(8, topology=sys.argv[1]).plan]
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def plan(topology: Topology | Path, workers: int = 8) -> list[str]:
    return [placement.places for placement in OMPProcessManager(workers, topology=topology).plan]


def run(settings: Settings) -> None:
    server = write_machine(settings.folder / "768", SERVER_768 + "style full")
    giant = write_machine(settings.folder / "8192", SERVER_8192)
    topology, peers = Topology.read(server), load_peers(settings)
    # Each is repeated, so that none is timed on the caches that the one before it has emptied.
    timers = {
        "ours": timed(lambda: plan(server), 10),
        "giant": timed(lambda: plan(giant), 2),
        "read": timed(lambda: Topology.read(server), 10),
        "plan": timed(lambda: plan(topology, 64), 50),
    }
    if peers:
        timers["hwloc"] = lambda: peers.time_hwloc_load(bytes(server), 768)
        timers["floor"] = lambda: sum(peers.time_floor(bytes(server), 384) for _ in range(10)) / 10
    if shutil.which("lscpu"):
        timers["lscpu"] = command("lscpu", "--sysroot", server, "--json", "--extended=CPU,CORE,NODE")
    times = interleave(timers, 25)
    if peers:
        compare("hwloc's load / our read and plan, 768 CPUs", times["hwloc"], times["ours"], at_least=25)
        compare("our read and plan / one file a core, in C", times["ours"], times["floor"], at_most=2.5)
    else:
        skipped("hwloc and the floor", "gcc and libhwloc-dev")
    if "lscpu" in times:
        compare("lscpu / our read and plan", times["lscpu"], times["ours"])
    each = [[seconds / cpus for seconds in times[name]] for name, cpus in (("giant", 8192), ("ours", 768))]
    compare("time per CPU at 8,192 / at 768", *each, at_most=1.5)
    compare("planning 64 workers with places / the read", times["plan"], times["read"], at_most=0.1)
    small, large = (
        int(subprocess.check_output([sys.executable, "-c", PEAK, root])) for root in (server, giant)
    )
    more = (large - small) / 1000
    print(f"  peak memory at 8,192 CPUs is {more:.1f} MB more than at 768: {verdict(more, at_most=10)}")
    statements = {
        "read and plan 768 CPUs": f"[p.places for p in OMPProcessManager(8, topology={str(server)!r}).plan]",
        "read and plan 8,192 CPUs": f"[p.places for p in OMPProcessManager(8, topology={str(giant)!r}).plan]",
        "plan 64 workers": "[p.places for p in OMPProcessManager(64, topology=server).plan]",
    }
    compare_statements(settings, statements, f"server = Topology.read({str(server)!r})")
