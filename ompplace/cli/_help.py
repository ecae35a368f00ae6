"""The text of `--help`."""

from __future__ import annotations

_TOP = """\
usage: ompplace VERB [OPTIONS]

Gives each OpenMP worker its own cores, in every runtime and import order.

  show      draw the machine, the plan and the runtime choice
  run       start workers in their places
  env       print one worker's variables
  check     tell why the cores of live processes are idle
  capture   save this machine for --sysroot

examples:
  ompplace show -n 2
  ompplace run -n 2 -- python worker.py
  ompplace check 4242

`ompplace VERB --help` lists a verb's options; `ompplace --version`, the version."""

_PLAN = """\
plan options:
  -n, --workers N  workers on this host (1, or one per domain of --strategy)
  --rank I         only worker I (all, or the launcher's local rank)
  --strategy S     auto, all, sockets, nodes, books, l3 or cores
  --smt N|all      threads a core (1; up to 4 on POWER)
  --cpus MASK      the pool to plan from, such as 0-15,32-47
  --map 'A|B'      each worker's exact CPUs, in rank order
  --threads N      team size (the worker's whole share)
  --equal          trim every team to the smallest
  --reserve N      whole cores to leave free
  --kind K         all, performance or efficiency cores
  --near DEV,...   put rank i by device i: a PCI address, an interface or gpu:N
  --bind B         auto, threads, strict, worker or none
  --memory M       auto, bind, prefer, interleave or none
  --runtime R      the preload: auto, gnu, llvm, intel, a path or none
  --claim N        take N cores that no other ompplace job holds
  --from ENGINE    obey the variables of vllm or sglang
  --no-home        do not keep the first thread on its home CPU
  --inherit        pass places, counts and preload on to the worker's children
"""

_VERBS = {
    "show": f"""\
usage: ompplace show [OPTIONS] [-- COMMAND]

Draws the machine, its limits, the plan, and the runtime that would be preloaded
for COMMAND or for this Python. It starts nothing.

  --json           print JSON
  --sysroot PATH   read the machine from a capture, an archive or a folder

{_PLAN}
examples:
  ompplace show -n 2
  ompplace show --strategy nodes --json
  ompplace show -- python worker.py""",
    "run": f"""\
usage: ompplace run [OPTIONS] -- COMMAND [ARGUMENTS]

Starts COMMAND once for each worker, and stops them all if one fails. Under
torchrun, mpirun or srun it places just the launcher's rank.

  --tag            put the rank in front of each line of output
  --substitute     replace {{rank}} in the command with the worker's rank
  --grace SECONDS  time between SIGTERM and SIGKILL (10)
  --check          report on the workers once they are busy
  --wait           with --claim, wait for free cores

{_PLAN}
examples:
  ompplace run -n 2 -- python worker.py
  ompplace run -n 2 --tag --substitute -- echo 'I am {{rank}}'
  ompplace run --claim 1 --wait -- python worker.py""",
    "env": f"""\
usage: ompplace env [OPTIONS] [-- COMMAND]

Prints one worker's variables, with a preload that is safe for COMMAND or for
this Python, and its taskset list.

  --format F       sh (to eval), file (NAME=value lines) or json
  --json           the same as --format json
  --sysroot PATH   read the machine from a capture, an archive or a folder

{_PLAN}
examples:
  (eval "$(ompplace env)"; taskset -c "$OMPPLACE_CPUS" python worker.py)
  ompplace env -n 2 --rank 1 --format file > worker1.env""",
    "check": """\
usage: ompplace check [OPTIONS] PID...

Judges live processes and their children by their threads' masks and load. It
only reads /proc. The exit status is 1 for a fault, and 0 for advice or none.

  --json              print JSON; with --watch, a line a report
  --watch             repeat until the processes end, or Ctrl-C
  --interval SECONDS  length of the sample (0.25; 1 with --watch)

examples:
  ompplace check $$
  ompplace check --watch $(pgrep -f vllm)""",
    "capture": """\
usage: ompplace capture [--sysroot PATH] FILE

Saves this machine's topology and this process's limits as a .tar.gz, with no
host name or user data in it.

  --sysroot PATH   capture the machine in this archive or folder instead

examples:
  ompplace capture machine.tar.gz
  ompplace show --sysroot machine.tar.gz -n 2""",
}


def help_text(verb: str | None) -> str:
    return _VERBS[verb] if verb else _TOP
