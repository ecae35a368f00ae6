"""The preloaded library's host-wide locks, for Python."""

from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memset

import os


cdef extern from "_platform_native.h":
    ctypedef struct Mask:
        pass
    bint add_cpus(Mask* mask, const char* text)
    ctypedef struct RawLock "Lock":
        pass
    ctypedef enum LockKind:
        _PINS "PINS"
        _CLAIMS "CLAIMS"
        _WAITS "WAITS"
    enum:
        _PID_BITS "PID_BITS"
        _TAG_BITS "TAG_BITS"
    void prepare_locks(int space)
    bint c_can_lock "can_lock"()
    int64_t c_holder_of "holder_of"(int pid)
    RawLock* c_lock_cpus "lock_cpus"(LockKind kind, int64_t holder, const Mask* cpus)
    RawLock* c_lock_number "lock_number"(uint64_t number)
    void release_lock(RawLock* lock)
    void list_locks(LockKind kind, void (*visit)(int64_t, int, int, void*) noexcept, void* context)

PINS, CLAIMS, WAITS, PID_BITS, TAG_BITS = _PINS, _CLAIMS, _WAITS, _PID_BITS, _TAG_BITS


cdef class Lock:
    """Held until `release`, or the end of this process. In a fork it is not held."""

    cdef RawLock* raw
    cdef int pid

    @property
    def is_held(self):
        return self.raw != NULL and self.pid == os.getpid()

    def release(self):
        if self.is_held:
            release_lock(self.raw)
        self.raw = NULL


cdef Lock wrap(RawLock* raw):
    if raw == NULL:
        return None
    cdef Lock lock = Lock()
    lock.raw, lock.pid = raw, os.getpid()
    return lock


def prepare(int space):
    """Returns whether locks hold here."""
    prepare_locks(space)
    return c_can_lock()


def holder_of(int pid):
    return c_holder_of(pid)


def lock_cpus(int kind, int64_t holder, cpus):
    cdef Mask mask
    memset(&mask, 0, sizeof(mask))
    return wrap(c_lock_cpus(<LockKind>kind, holder, &mask)) if add_cpus(&mask, str(cpus).encode()) else None


def lock_number(uint64_t number):
    return wrap(c_lock_number(number))


cdef void note(int64_t holder, int first, int end, void* found) noexcept:
    (<list>found).append((holder, range(first, end)))


def locked(int kind):
    """Each lock's holder and CPUs."""
    found = []
    list_locks(<LockKind>kind, note, <void*>found)
    return found
