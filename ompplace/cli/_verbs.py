"""The verbs, each with its options and the text of its help. The code of verb V is `main` in `_V.py`."""

from ompplace._options import DECLARED, Option
from ompplace._record import Record

SHELLS = ("bash", "zsh", "fish")
SYSTEMD = "systemd"
COMMAND, PIDS, FILE, WORD = "command", "pids", "file", "word"  # what a verb's operands are


class Verb(Record):
    """`options` are its own. One that `plans` takes the plan options too, and a command."""

    summary: str
    usage: str
    description: str
    options: tuple[Option, ...]
    examples: tuple[str, ...]
    operands: str = COMMAND
    words: tuple[str, ...] = ()  # that its operand may be
    plans: bool = False
    starts_workers: bool = False

    @property
    def plan_options(self) -> list[Option]:
        offered = [option for option in DECLARED.values() if self.starts_workers or not option.needs_run]
        return [*offered, _FROM] if self.plans else []

    @property
    def by_flag(self) -> dict[str, Option]:
        return {option.flag: option for option in (*self.options, *self.plan_options)}


_FROM = Option(
    flag="--from", value="ENGINE", help="obey the variables of vllm or sglang", words=("vllm", "sglang")
)
_JSON = Option(flag="--json", help="print JSON")
_SUBSTITUTE = Option(flag="--substitute", help="replace {rank} in the command with the worker's rank")
_METRIC = Option(
    flag="--metric", value="REGEX", help="score by the last number that this matches in the output"
)
_MINIMIZE = Option(flag="--minimize", help="with --metric, less is better and the worst worker counts")
_SYSROOT = Option(
    flag="--sysroot", value="PATH", help="read the machine from a capture, an archive or a folder"
)

VERBS = {
    "show": Verb(
        summary="draw the machine, the plan and the runtime choice",
        usage="[OPTIONS] [-- COMMAND]",
        description="Draws the machine, its limits, the plan, and the runtime that would be preloaded "
        "for COMMAND or for this Python. It starts nothing.",
        options=(_JSON, _SYSROOT),
        examples=(
            "ompplace show -n 2",
            "ompplace show --strategy nodes --json",
            "ompplace show -- python worker.py",
        ),
        plans=True,
    ),
    "run": Verb(
        summary="start workers in their places",
        usage="[OPTIONS] -- COMMAND [ARGUMENTS]",
        description="Starts COMMAND once for each worker, and stops them all if one fails. Under "
        "torchrun, mpirun or srun it places just the launcher's rank.",
        options=(
            Option(flag="--tag", help="put the rank in front of each line of output"),
            _SUBSTITUTE,
            Option(
                flag="--grace", value="SECONDS", help="time to end, after SIGTERM or the last worker (10)"
            ),
            Option(flag="--check", help="report on the workers once they are busy"),
            Option(flag="--report", help="at the end, say what ompplace did, and what would help"),
        ),
        examples=(
            "ompplace run -n 2 -- python worker.py",
            "ompplace run --children 2 -- python script_with_a_pool.py",
            "ompplace run -n 2 --tag --substitute -- echo 'I am {rank}'",
            "ompplace run --claim 1 --wait -- python worker.py",
        ),
        plans=True,
        starts_workers=True,
    ),
    "activate": Verb(
        summary="put plain `run` in force for all that a shell starts",
        usage=f"[{'|'.join([*SHELLS, SYSTEMD])}]",
        description='Prints lines for your shell to read: eval "$(ompplace activate)", or in fish, ompplace '
        "activate fish | source. With systemd, it prints a unit's EnvironmentFile.",
        options=(),
        examples=('eval "$(ompplace activate)"', "ompplace activate systemd > ompplace.env"),
        operands=WORD,
        words=(*SHELLS, SYSTEMD),
    ),
    "deactivate": Verb(
        summary="undo activate",
        usage=f"[{'|'.join(SHELLS)}]",
        description="Prints the lines that give a shell back the variables that it had before activate.",
        options=(),
        examples=('eval "$(ompplace deactivate)"',),
        operands=WORD,
        words=SHELLS,
    ),
    "report": Verb(
        summary="sum up what ompplace did for the programs of a shell or a service",
        usage="[--json] [FILE]",
        description="Sums up the file that OMPPLACE_REPORT names, as `run --report` does for one command.",
        options=(_JSON,),
        examples=("OMPPLACE_REPORT=week.log ompplace run -- python worker.py", "ompplace report week.log"),
        operands=FILE,
    ),
    "compare": Verb(
        summary="time a command alone and under run",
        usage="[OPTIONS] -- COMMAND [ARGUMENTS]",
        description="Runs COMMAND by turns alone and under `ompplace run` with these options, and prints the "
        "times, the peak memories and their ratio. With -n, alone is that many bare copies.",
        options=(
            Option(flag="--budget", value="TIME", help="time for all the rounds, as in 90 or 10m (1m)"),
            Option(flag="--copies", value="N", help="run N copies side by side, each under its own `run`"),
            _METRIC,
            _MINIMIZE,
            _SUBSTITUTE,
            _JSON,
        ),
        examples=(
            "ompplace compare --budget 2 -- python worker.py",
            "ompplace compare --copies 2 --metric 'tokens/s: (\\S+)' -- python bench.py",
        ),
        plans=True,
        starts_workers=True,
    ),
    "env": Verb(
        summary="print one worker's variables",
        usage="[OPTIONS] [-- COMMAND]",
        description="Prints one worker's variables, with a preload that is safe for COMMAND or for "
        "this Python, and its taskset list.",
        options=(
            Option(
                flag="--format",
                value="F",
                help="sh (to eval), file (NAME=value lines) or json",
                words=("sh", "file", "json"),
            ),
            _JSON._replace(help="the same as --format json"),
            _SYSROOT,
        ),
        examples=(
            '(eval "$(ompplace env)"; taskset -c "$OMPPLACE_CPUS" python worker.py)',
            "ompplace env -n 2 --rank 1 --format file > worker1.env",
        ),
        plans=True,
    ),
    "check": Verb(
        summary="tell why the cores of live processes are idle",
        usage="[OPTIONS] [PID...]",
        description="Judges live processes and their children by their threads' masks and load; with no "
        "id, it draws every job of the host, and judges yours. It changes nothing. The exit status is 1 "
        "for a fault, and 0 for advice or none.",
        options=(
            _JSON._replace(help="print JSON; with --watch, a line a report"),
            Option(flag="--all", help="judge other users' jobs too, as root"),
            Option(flag="--watch", help="repeat until the processes end, or Ctrl-C"),
            Option(flag="--interval", value="SECONDS", help="length of the sample (0.25; 1 with --watch)"),
        ),
        examples=("ompplace check", "ompplace check $$", "ompplace check --watch $(pgrep -f vllm)"),
        operands=PIDS,
    ),
    "fix": Verb(
        summary="move the threads of live processes, with no restart",
        usage="[OPTIONS] PID...",
        description="Frees stacked threads, gives rival workers their own cores, and returns workers to "
        "their plan, in these processes and their children. Then it checks again, and exits as check does.",
        options=(
            Option(flag="--cpus", value="MASK", help="the CPUs to use (those that the processes were given)"),
            Option(flag="--dry-run", help="only say what it would change"),
            _JSON,
            Option(flag="--interval", value="SECONDS", help="length of each sample (0.25)"),
        ),
        examples=("ompplace fix --dry-run $$", "ompplace fix $(pgrep -of 'vllm serve')"),
        operands=PIDS,
    ),
    "tune": Verb(
        summary="measure which plan suits a command best",
        usage="[OPTIONS] -- COMMAND [ARGUMENTS]",
        description="Runs COMMAND many times to find the best threads, binding, runtime and allocator, "
        "and with --copies the best number of workers. A plan option that you give is fixed.",
        options=(
            Option(flag="--budget", value="TIME", help="time for the whole search, as in 90 or 10m (5m)"),
            Option(flag="--copies", help="also try copies of the command side by side, for throughput"),
            _METRIC,
            _MINIMIZE,
            _SUBSTITUTE,
            _JSON,
        ),
        examples=(
            "ompplace tune --budget 2 -- python worker.py",
            "ompplace tune --copies --metric 'tokens/s: (\\S+)' -- python bench.py",
        ),
        plans=True,
        starts_workers=True,
    ),
    "capture": Verb(
        summary="save this machine for --sysroot",
        usage="[--sysroot PATH] FILE",
        description="Saves this machine's topology and this process's limits as a .tar.gz, with no "
        "host name or user data in it.",
        options=(_SYSROOT._replace(help="capture the machine in this archive or folder instead"),),
        examples=("ompplace capture machine.tar.gz", "ompplace show --sysroot machine.tar.gz -n 2"),
        operands=FILE,
    ),
    "completion": Verb(
        summary="print a script that completes these commands in a shell",
        usage="|".join(SHELLS),
        description='In ~/.bashrc, put eval "$(ompplace completion bash)". In ~/.zshrc, put the same for zsh '
        "after compinit. In fish's config.fish, put ompplace completion fish | source.",
        options=(),
        examples=("ompplace completion bash > ompplace.bash",),
        operands=WORD,
        words=SHELLS,
    ),
}
