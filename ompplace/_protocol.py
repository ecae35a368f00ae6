"""Every variable, role, runtime family and library name that a launch and its workers share.

The C files get the same names from the header that `_native/write_header.py` makes of this module. That
happens before anything is built, so this module imports nothing as it loads.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Mapping

# Our public variables.
PREFIX = "OMPPLACE_"
RANK = "OMPPLACE_RANK"
WORKERS = "OMPPLACE_WORKERS"
CPUS = "OMPPLACE_CPUS"
HOME = "OMPPLACE_HOME"
SPIN = "OMPPLACE_SPIN"
CHILD = "OMPPLACE_CHILD"
CHILDREN = "OMPPLACE_CHILDREN"
VLLM = "OMPPLACE_VLLM"
DEBUG_FILE = "OMPPLACE_DEBUG"
REPORT_FILE = "OMPPLACE_REPORT"
DISABLE = "OMPPLACE_DISABLE"

# Our internal variables, which docs/architecture.md explains.
LAUNCH = "OMPPLACE_LAUNCH"
ROLE = "OMPPLACE_ROLE"
PRELOAD = "OMPPLACE_PRELOAD"
GIVEN = "OMPPLACE_GIVEN"
GIVEN_SEPARATOR = "/"  # between its NAME=value entries, since places hold commas and colons
USER_PREFIX = "OMPPLACE_USER_"
STARTERS_CHILD = "OMPPLACE_STARTERS_CHILD"
LOCK_SPACE = "OMPPLACE_LOCK_SPACE"
MANAGERS = "OMPPLACE_MANAGERS"
BEFORE_PLACE = "OMPPLACE_BEFORE_PLACE"
BEFORE_ACTIVATE = "OMPPLACE_BEFORE_ACTIVATE"
JOBS_PREFIX = "OMPPLACE_JOBS_"
VLLM_SERVER = "OMPPLACE_VLLM_SERVER"
VLLM_USERS_PRELOAD = "OMPPLACE_VLLM_USERS_PRELOAD"

# The fields of the record in LAUNCH. Nothing changes them after the launch.
JOB_FIELD = "job"  # a random name, which keeps the locks of two launches apart. `env` leaves it out.
DEPTH_FIELD = "depth"  # of nested launches, so that an inner record always differs from the outer one
OPTIONS_FIELD = "options"  # the plan options, for a vLLM below and for the restart lines of `check`
LAUNCHERS_FIELD = "launchers"  # a checksum of the variables of each launcher above the launch
BIND_FIELD = "bind"
THREADS_FIELD = "threads"
DEFAULT_THREADS_FIELD = "default_threads"  # for a library that finds no count in its variable
TEAM_FIELD = "team"  # the CPUs to pin to
SHARE_FIELD = "share"  # if that is wider than the mask
RESERVED_FIELD = "reserved"
CORES_FIELD = "cores"  # those of the share, by node and L3 group: _native/cores.h
ANY_CORES_FIELD = "any_cores"  # A small team may take any idle cores, and not only the planned ones.
INHERIT_FIELD = "inherit"
SEPARATE_POOLS_FIELD = "separate_pools"  # under --runtime none
RUNTIME_FIELD = "runtime"  # the preloaded one, which was proved safe for one program only
SPARE_MEMORY_FIELD = "spare_memory"  # the megabytes that a worker may keep. Without it, malloc is left alone.
FILTERS_FIELD = "filters"  # how many seccomp filters the launch has tried its calls against
PLACEMENTS_FIELD = "placements"  # of a parent's children: _native/placements.c
PROGRAM_FIELD = "program"  # the parent's executable, if it is known
RANK_SOURCES_FIELD = "rank_sources"  # the variables that can choose a child's placement
HOST_FILES_FIELD = "host_files"  # after `activate`: _native/activation.c
LIMIT_FILES_FIELD = "limit_files"
VLLM_LAYOUT_FIELD = "vllm_layout"  # the --map, --near or --strategy that describes a server's ranks
_SEPARATORS = "@%^!" + "".join(map(chr, range(1, 9)))  # Shells take the first ones as plain text.

ON = "1"
WORDS_FOR_NO = ("false", "no", "off", "0", "")

# The values of ROLE. A wrapper passes the worker's variables on, so it has no value of its own.
PLAIN = "plain"  # every process of a job whose CPUs nobody has spelled out
WORKER = "worker"
HELPER = "helper"
PARENT = "parent"
UNDER_PARENT = "under-parent"  # a worker that finds its own placement, or a wrapper on the way to one
UNDER_UNKNOWN_PARENT = "under-unknown-parent"  # the same behind a shell, where any worker may be the parent
PLANNED_ROLES = (PLAIN, WORKER, PARENT, UNDER_PARENT, UNDER_UNKNOWN_PARENT)

# The values of SPIN.
SPIN_AUTO = "auto"
SPIN_ALWAYS = "always"
SPIN_NEVER = "never"

# The names of the watcher, the thread that makes crowded teams give way. The kernel keeps 15 letters.
WATCHER_READY = "ompplace:ready"
WATCHER_CROWDED = "ompplace:yields"
WATCHER_CANNOT = "ompplace:cannot"
WATCHER_NAMES = (WATCHER_READY, WATCHER_CROWDED, WATCHER_CANNOT)

# The variables of the loader, the runtimes and other thread pools.
LD_PRELOAD = "LD_PRELOAD"
GLIBC_TUNABLES = "GLIBC_TUNABLES"
OMP_NUM_THREADS = "OMP_NUM_THREADS"
OMP_THREAD_LIMIT = "OMP_THREAD_LIMIT"
OMP_DYNAMIC = "OMP_DYNAMIC"
OMP_PLACES = "OMP_PLACES"
OMP_PROC_BIND = "OMP_PROC_BIND"
OMP_TOOL_LIBRARIES = "OMP_TOOL_LIBRARIES"
OMP_WAIT_POLICY = "OMP_WAIT_POLICY"
GOMP_SPINCOUNT = "GOMP_SPINCOUNT"
GOMP_CPU_AFFINITY = "GOMP_CPU_AFFINITY"
KMP_AFFINITY = "KMP_AFFINITY"
KMP_BLOCKTIME = "KMP_BLOCKTIME"
KMP_INIT_AT_FORK = "KMP_INIT_AT_FORK"
KMP_LIBRARY = "KMP_LIBRARY"
KMP_TPAUSE = "KMP_TPAUSE"
MKL_NUM_THREADS = "MKL_NUM_THREADS"
MKL_DYNAMIC = "MKL_DYNAMIC"
MKL_THREADING_LAYER = "MKL_THREADING_LAYER"
OPENBLAS_NUM_THREADS = "OPENBLAS_NUM_THREADS"
OPENBLAS_THREAD_TIMEOUT = "OPENBLAS_THREAD_TIMEOUT"
BLIS_NUM_THREADS = "BLIS_NUM_THREADS"
GOTO_NUM_THREADS = "GOTO_NUM_THREADS"
NUMEXPR_THREADS = "NUMEXPR_NUM_THREADS"
NUMEXPR_LIMIT = "NUMEXPR_MAX_THREADS"
RAYON_THREADS = "RAYON_NUM_THREADS"
JOBLIB_CPUS = "LOKY_MAX_CPU_COUNT"
NUMBA_THREADS = "NUMBA_NUM_THREADS"
ACCELERATE_THREADS = "VECLIB_MAXIMUM_THREADS"
VLLM_BIND = "VLLM_CPU_OMP_THREADS_BIND"
VLLM_NODES = "CPU_VISIBLE_MEMORY_NODES"
SGLANG_BIND = "SGLANG_CPU_OMP_THREADS_BIND"

# Where one of these is unset, its library obeys OMP_NUM_THREADS.
FOLLOWING_COUNTS = (MKL_NUM_THREADS, OPENBLAS_NUM_THREADS, BLIS_NUM_THREADS)
# These pools size themselves by the host, whatever the mask. ONNX Runtime then also pins across all of it.
ORT_THREADS = "ORT_INTRA_OP_NUM_THREADS"
LLAMA_THREADS = "LLAMA_ARG_THREADS"
MASK_BLIND_COUNTS = (ORT_THREADS, LLAMA_THREADS)
# These follow the mask, and get the launch's default where that has more CPUs than may be used.
DEFAULTED_COUNTS = (OMP_NUM_THREADS, RAYON_THREADS)
# When CPUs are divided, each is set to the team's size.
COUNT_VARIABLES = (
    OMP_NUM_THREADS,
    *FOLLOWING_COUNTS,
    NUMEXPR_THREADS,
    NUMEXPR_LIMIT,
    NUMBA_THREADS,
    RAYON_THREADS,
    *MASK_BLIND_COUNTS,
)
# Each of these can only make a team smaller.
LIMIT_VARIABLES = (
    OMP_DYNAMIC,
    OMP_THREAD_LIMIT,
    "OMP_DYNAMIC_ALL",
    "OMP_THREAD_LIMIT_ALL",
    "KMP_ALL_THREADS",
    "KMP_DEVICE_THREAD_LIMIT",
    "KMP_MAX_THREADS",
    KMP_LIBRARY,
)
# Each of these could make one larger than our count.
RIVAL_COUNTS = (
    "MKL_DOMAIN_NUM_THREADS",
    GOTO_NUM_THREADS,
    *(f"BLIS_{loop}_NT" for loop in ("JC", "PC", "IC", "JR", "IR")),
)
# At 0 these leave every team one thread. Any other value is about nested teams, and stays.
LEVEL_VARIABLES = ("OMP_MAX_ACTIVE_LEVELS", "OMP_MAX_ACTIVE_LEVELS_ALL")
# Each makes a runtime pin its threads.
BINDING_VARIABLES = (
    OMP_PLACES,
    OMP_PROC_BIND,
    GOMP_CPU_AFFINITY,
    KMP_AFFINITY,
    "KMP_HW_SUBSET",
    "KMP_PLACE_THREADS",
)
# These decide how an idle thread waits. They are the user's to set.
WAITING_VARIABLES = (OMP_WAIT_POLICY, f"{OMP_WAIT_POLICY}_ALL", GOMP_SPINCOUNT, KMP_BLOCKTIME, KMP_LIBRARY)
# By these the user configures glibc's malloc, which we then leave alone.
MALLOC_PREFIX = "MALLOC_"
MALLOC_TUNABLES = ("glibc.malloc.", "glibc.mem.")
USUAL_SPIN_COUNT = "300000"  # libgomp's default
HYBRID_AWARE_VERSION = "GOMP_5.1.2"  # A libgomp that has it, from GCC 14, hardly spins on hybrid Intel CPUs.
SUFFIX_AWARE_VERSION = "GOMP_5.1.1"  # One that has it, from GCC 13, reads OMP_STACKSIZE_ALL and the like.
# OpenBLAS's idle threads spin for 2 to the power of this many cycles. Its default is 28, a tenth of a second.
OPENBLAS_SHORT_TIMEOUT = "20"
OPENBLAS_SHORTEST_TIMEOUT = "4"
# What a launch sets or removes for the worker's runtime alone. A helper gets the user's values back.
WORKERS_SETTINGS = (HOME, MKL_THREADING_LAYER, KMP_BLOCKTIME, KMP_TPAUSE)

# Our preloaded library. vLLM takes any preload with "libomp" in its name for LLVM's runtime.
WORKER_LIBRARY = "ompplace-worker.so"
PYTHON_COMMAND = "ompplace-python"  # the script that the `ompplace` command becomes on Linux
PYTHONPATH = "PYTHONPATH"
# These are meant for the job, and would stop that script or make it print.
JOBS_PYTHON_VARIABLES = tuple(
    f"PYTHON{name}" for name in ("HOME", "PLATLIBDIR", "VERBOSE", "PROFILEIMPORTTIME", "INSPECT", "WARNINGS")
)

# The runtime families.
GNU = "gnu"
LLVM = "llvm"
INTEL = "intel"


class Family:
    """One implementation of OpenMP. `is_kmp` marks the two that share Intel's code and its KMP_ variables."""

    def __init__(self, stem: str, sonames: tuple[str, ...], source: str, is_kmp: bool) -> None:
        self.stem, self.sonames, self.source, self.is_kmp = stem, sonames, source, is_kmp


FAMILIES = {
    GNU: Family("libgomp", ("libgomp.so.1",), "GCC's libgomp", is_kmp=False),
    LLVM: Family("libomp", ("libomp.so.5", "libomp.so"), "LLVM's libomp", is_kmp=True),
    INTEL: Family("libiomp5", ("libiomp5.so",), "the intel-openmp package", is_kmp=True),
}
KMP_FAMILIES = frozenset(name for name, family in FAMILIES.items() if family.is_kmp)
GNU_STEM = FAMILIES[GNU].stem
RUNTIME_STEMS = tuple(family.stem for family in FAMILIES.values())
# A runtime's own plug-ins and tools, which load only after it.
ACCESSORIES = ("libgomp-plugin", "libomptarget", "libompd", "libiomp5_", "libiompstubs", "libarcher")
MKL_PREFIX = "libmkl"
MKL_INTEL_LAYER = "libmkl_intel_thread"  # It loads libiomp5 without naming it.

_FAMILY_OF_STEM = {family.stem: name for name, family in FAMILIES.items()}


def family_of(name: str | None) -> str | None:
    """The family of a runtime's file name, with or without a wheel's hash."""
    if not name or "omp" not in name:
        return None
    stem, _, suffix = name.rpartition("/")[2].partition(".so")[0].partition("-")
    return None if suffix.startswith("plugin") else _FAMILY_OF_STEM.get(stem)


class Allocator:
    def __init__(self, sonames: tuple[str, ...], packages: str) -> None:
        self.sonames, self.packages = sonames, packages


TCMALLOC = "tcmalloc"
ALLOCATORS = {
    TCMALLOC: Allocator(
        ("libtcmalloc_minimal.so.4", "libtcmalloc.so.4"),
        "Debian's libtcmalloc-minimal4 or conda's gperftools",
    ),
    "jemalloc": Allocator(("libjemalloc.so.2",), "Debian's libjemalloc2 or conda's jemalloc"),
    "mimalloc": Allocator(
        ("libmimalloc.so.3", "libmimalloc.so.2"), "Debian's libmimalloc-dev or conda's mimalloc"
    ),
}
SYSTEM_ALLOCATOR = "system"  # glibc's, with nothing of ours in front of it
_OTHER_ALLOCATORS = ("tbbmalloc_proxy", "snmalloc", "hoard", "rpmalloc", "hardened_malloc", "scudo", "mesh")


def allocator_of(path: str) -> str | None:
    """The allocator that a library's name stands for."""
    name = path.rpartition("/")[2].removeprefix("lib")
    return next((each for each in (*ALLOCATORS, *_OTHER_ALLOCATORS) if name.startswith(each)), None)


def is_our_library(path: str) -> bool:
    return path.endswith(WORKER_LIBRARY)


def preloads_in(variables: Mapping[str, str], name: str = LD_PRELOAD) -> list[str]:
    return variables.get(name, "").replace(":", " ").split()


def binding_in(variables: Mapping[str, str]) -> list[str]:
    """The variables among these that make a runtime pin its threads."""
    if variables.get(OMP_PROC_BIND, "").lower() == "false" and KMP_AFFINITY not in variables:
        return []
    off = ("", "false", "none", "disabled")
    return [name for name in BINDING_VARIABLES if variables.get(name, "").lower() not in off]


def packed(fields: Mapping[str, str]) -> str:
    """As in `@bind=threads@team=0-3@`. The separator is in no value, so nothing has to be escaped."""
    entries = [f"{name}={value}" for name, value in fields.items()]
    for separator in _SEPARATORS:
        if not any(separator in entry for entry in entries):
            return separator.join(["", *entries, ""]) if entries else ""
    from ompplace._errors import PlanError

    raise PlanError(f"{max(entries, key=len)!r:.80} has too many control characters; rename the file")


def unpacked(text: str) -> dict[str, str]:
    entries = text.split(text[0])[1:-1] if text else []
    return {name: value for name, _, value in (entry.partition("=") for entry in entries)}


def launch_in(variables: Mapping[str, str]) -> dict[str, str]:
    """The fields of the launch that these variables come from."""
    return unpacked(variables.get(LAUNCH, ""))


def role_in(variables: Mapping[str, str]) -> str | None:
    """The role of a process that has these variables, or None if it is not under ompplace."""
    role = variables.get(ROLE)
    return role if role in (*PLANNED_ROLES, HELPER) else None
