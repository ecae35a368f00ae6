"""The Linux calls that `os` lacks, which elsewhere raise OSError, and the library's look at executables."""

from libc.errno cimport errno
from libc.string cimport memset

from ompplace._cpuset cimport Bits, CpuSet, bits_add, freeze

import os


cdef extern from "_platform.h" nogil:
    long op_set_mempolicy(int mode, const unsigned long* mask, size_t bits)
    long op_get_mempolicy(int* mode, unsigned long* mask, size_t bits)
    int op_die_with_parent(int signal)
    int op_adopt_orphans()
    long op_get_robust_list(int thread, size_t* head, size_t* size)
    bint op_forbids_masks()
    bint op_kills_for_policies()

cdef extern from "_platform_native.h":
    enum:
        _IS_STATIC "IS_STATIC"
        _HAS_OTHER_ARCHITECTURE "HAS_OTHER_ARCHITECTURE"
        _HAS_OTHER_LIBC "HAS_OTHER_LIBC"
    int c_linkage_of "linkage_of"(const char* path)
    const char* c_find_on_path "find_on_path"(const char* name, const char* folders, char* path)

IS_STATIC, HAS_OTHER_ARCHITECTURE, HAS_OTHER_LIBC = _IS_STATIC, _HAS_OTHER_ARCHITECTURE, _HAS_OTHER_LIBC

cdef enum:
    LONGEST_PATH = 4096
    MAX_NODES = 1024  # the most that a kernel can be built for
    MAX_LONGS = 32

cdef int LONG_BITS = 8 * sizeof(unsigned long)


cdef int check(long result) except -1:
    cdef int code = errno
    if result < 0:
        raise OSError(code, os.strerror(code))
    return 0


def get_memory_policy():
    """The calling thread's policy mode, flags included, and its nodes."""
    cdef unsigned long mask[MAX_LONGS]
    cdef int mode = 0, node
    cdef Bits bits
    memset(mask, 0, sizeof(mask))
    check(op_get_mempolicy(&mode, mask, MAX_NODES))
    bits.used = 0
    for node in range(MAX_NODES):
        if (mask[node // LONG_BITS] >> (node % LONG_BITS)) & 1:
            bits_add(&bits, node)
    return mode, freeze(&bits)


def set_memory_policy(int mode, CpuSet nodes not None):
    cdef unsigned long mask[MAX_LONGS]
    cdef int node
    memset(mask, 0, sizeof(mask))
    for node in nodes:
        if node >= MAX_NODES:
            raise ValueError(f"node {node} is past the kernel's limit of {MAX_NODES} nodes")
        mask[node // LONG_BITS] |= 1UL << (node % LONG_BITS)
    # The kernel subtracts one from the count of bits.
    check(op_set_mempolicy(mode, mask, MAX_NODES + 1))


def forbidden_calls():
    """Those of our calls that a seccomp filter forbids, as systemd's SystemCallFilter=~@resources does.

    A memory policy that is merely refused, as in Docker, is reported where it is set.
    """
    verdicts = {"sched_setaffinity": op_forbids_masks(), "set_mempolicy": op_kills_for_policies()}
    return tuple([name for name in verdicts if verdicts[name]])


def linkage_of(str path):
    """Whether the executable can load a preload, as the preloaded library judges it before an exec."""
    return c_linkage_of(os.fsencode(path))


def find_on_path(str name, str folders):
    """The file that execvp would run for a name without a slash, or None."""
    cdef char path[LONGEST_PATH]
    return os.fsdecode(<bytes>path) if c_find_on_path(os.fsencode(name), os.fsencode(folders), path) else None


def die_with_parent(int signal):
    """Get `signal` when the thread that started this process ends."""
    check(op_die_with_parent(signal))


def adopt_orphans():
    """Become the parent of every descendant that loses its own."""
    check(op_adopt_orphans())


def robust_list_of(int thread):
    """Its address in that thread's process."""
    cdef size_t head = 0, size = 0
    check(op_get_robust_list(thread, &head, &size))
    return head
