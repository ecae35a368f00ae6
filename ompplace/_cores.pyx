"""The preloaded library's choice of cores, for claims and strict places."""

from libc.string cimport memset

from _thread import allocate_lock


cdef extern from "_native/cores.c":
    ctypedef struct Mask:
        pass
    ctypedef struct TeamLocation:
        pass
    ctypedef struct CoreRequest:
        int size
        const Mask* allowed
        const Mask* unusable
        const TeamLocation* team
        int primary_cpu
    enum:
        NO_CPU
        MAX_CPUS
    bint has_cpu(const Mask* mask, int cpu)
    void read_cores(const char* text)
    int choose_cores(const CoreRequest* request, Mask* chosen)

cdef Mask all_cpus, no_cpus
cdef TeamLocation nowhere
memset(&all_cpus, 0xff, sizeof(Mask))
_lock = allocate_lock()  # cores.c has one table.


def closest_cores(str listing, int count):
    """A CPU of each of `count` cores that lie close together. cores.h has the form of the `listing`."""
    cdef CoreRequest request = CoreRequest(count, &all_cpus, &no_cpus, &nowhere, NO_CPU)
    cdef Mask chosen
    with _lock:
        read_cores(listing.encode())
        choose_cores(&request, &chosen)
    return [cpu for cpu in range(MAX_CPUS) if has_cpu(&chosen, cpu)]
