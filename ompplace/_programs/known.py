"""The programs that ompplace knows: those that start workers, and those with a thread count of their own."""

from ompplace import _protocol as protocol
from ompplace._record import Record


class Known(Record):
    """One row. Each text is a list with spaces between its items."""

    name: str
    commands: str  # the names of its scripts and modules
    verb: str = ""  # the first argument, if the command has several uses

    is_python: bool = True

    # Its number of workers, from the first of these that is there.
    flags: str = ""
    argument_variable: str = ""  # holds more arguments
    variables: str = ""
    default: int = 0
    # With any of these options or variables, or this file, the number may be another.
    doubts: str = ""
    settings_file: str = ""

    # How to walk its arguments.
    valued_letters: str = ""  # short options that take a value
    attached_letters: str = ""  # those that take one only in the same word
    # Set if its options end at the first operand. Of its long options, either these have a value, or all do
    # but these.
    valued_words: str | None = None
    switch_words: str | None = None

    gpu_words: str = ""  # in place of a number, these mean a worker for each GPU
    is_alone_with_one: bool = False  # With one worker it works in its own process.
    tasks_flag: str = ""  # how many threads of a worker compute at once
    limits_threads: bool = False  # It gives its workers one thread each if no count is set.

    pool_setting: str = ""  # the variable that limits its own pool
    pool_flags: str = ""  # These do the same, and it complains if it gets both.
    has_own_count: bool = False  # It must get none from us.

    # For `check`.
    libraries: str = ""  # A process that maps a file whose name begins so has its pool.
    own_setting: str = ""  # what sizes that pool inside the program

    def setting_given_by(self, words: tuple[str, ...]) -> str:
        """The variable that limits its pool, if the command has a flag for the same."""
        return "" if {*words}.isdisjoint(self.pool_flags.split()) else self.pool_setting


KNOWN = (
    Known(
        name="gunicorn",
        commands="gunicorn gunicorn.app.wsgiapp",
        flags="-w --workers",
        argument_variable="GUNICORN_CMD_ARGS",
        doubts="-c --config --paste --dirty-workers",
        settings_file="gunicorn.conf.py",
        variables="WEB_CONCURRENCY",
        default=1,
        valued_letters="bcegkmnptu",
    ),
    Known(
        name="uvicorn",
        commands="uvicorn",
        flags="--workers",
        variables="UVICORN_WORKERS WEB_CONCURRENCY",
        default=1,
        doubts="--reload --env-file UVICORN_RELOAD UVICORN_ENV_FILE",
        is_alone_with_one=True,
    ),
    Known(
        name="torchrun",
        commands="torchrun torch.distributed.run torch.distributed.launch",
        flags="--nproc-per-node --nproc_per_node",
        variables="PET_NPROC_PER_NODE",
        default=1,
        valued_letters="rt",
        gpu_words="gpu auto",
        switch_words="--standalone --module --no-python --run-path --virtual-local-rank --use-env",
        limits_threads=True,
    ),
    Known(
        name="xargs",
        commands="xargs",
        is_python=False,
        flags="-P --max-procs",
        default=1,
        valued_letters="EILadns",
        attached_letters="eil",
        valued_words="--arg-file --delimiter --max-args --max-chars --process-slot-var",
        is_alone_with_one=True,
    ),
    # Its -j is only an upper limit, so one ready target must get all the CPUs.
    Known(name="make", commands="make gmake", is_python=False),
    Known(
        name="pytest",
        commands="pytest py.test",
        flags="-n --numprocesses",
        argument_variable="PYTEST_ADDOPTS",
        valued_letters="Wckmopr",
        doubts="--maxprocesses --collect-only --pdb --tx -f --looponfail",
    ),
    *(
        Known(
            name="dask worker",
            commands=commands,
            verb=verb,
            flags="--nworkers",
            default=1,
            doubts="--no-nanny",
            tasks_flag="--nthreads",
            limits_threads=True,
        )
        for commands, verb in (("dask", "worker"), ("dask-worker distributed.cli.dask_worker", ""))
    ),
    Known(
        name="llama.cpp",
        commands="llama-server llama-cli llama-completion",
        pool_setting=protocol.LLAMA_THREADS,
        pool_flags="-t --threads",
        libraries="libllama libggml",
        own_setting="-t",
    ),
    Known(
        name="ONNX Runtime",
        commands="",
        pool_setting=protocol.ORT_THREADS,
        libraries="onnxruntime libonnxruntime",
        own_setting="intra_op_num_threads",
    ),
    # It has no variable of its own, but sizes its pool by this one of Slurm's.
    Known(
        name="DuckDB",
        commands="",
        pool_setting="SLURM_CPUS_ON_NODE",
        libraries="duckdb _duckdb libduckdb",
        own_setting="`SET threads`",
    ),
    # A count in its variables is fatal beside -nt or -ntomp, and otherwise applies to each of its own ranks.
    Known(name="gmx mdrun", commands="gmx gmx_d gmx_mpi gmx_mpi_d", verb="mdrun", has_own_count=True),
)


def known_program(words: tuple[str, ...]) -> Known | None:
    """`words` begin with the program's bare name."""
    for row in KNOWN if words else ():
        operands = [word for word in words[1:] if not word.startswith("-")]
        if words[0] in row.commands.split() and (not row.verb or operands[:1] == [row.verb]):
            return row
    return None
