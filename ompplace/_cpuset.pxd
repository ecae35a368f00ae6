cimport cython
from libc.stdint cimport uint64_t
from libc.string cimport memset


cdef extern from "_platform.h" nogil:
    int op_lowest_bit(uint64_t word)
    int op_count_bits(uint64_t word)

cdef enum:
    MAX_CPUS = 65536
    MAX_WORDS = 1024

# A set under construction. Words from `used` on are garbage, so starting one is `used = 0`.
cdef struct Bits:
    int used
    uint64_t words[MAX_WORDS]


@cython.final
cdef class CpuSet:
    cdef uint64_t* words
    cdef int used  # the last word is never zero, so equal sets have equal words
    cdef Py_hash_t cached_hash

    cdef int count(self) noexcept
    cdef int last(self) noexcept


cdef CpuSet freeze(const Bits* bits)
cdef str format_places(CpuSet cpus, bint wide_first)


cdef inline void bits_reach(Bits* bits, int word) noexcept nogil:
    if bits.used <= word:
        memset(bits.words + bits.used, 0, (word + 1 - bits.used) * sizeof(uint64_t))
        bits.used = word + 1


cdef inline void bits_add(Bits* bits, int cpu) noexcept nogil:
    bits_reach(bits, cpu >> 6)
    bits.words[cpu >> 6] |= (<uint64_t>1) << (cpu & 63)


cdef inline void bits_add_range(Bits* bits, int first, int last) noexcept nogil:
    cdef int low = first >> 6, high = last >> 6
    cdef uint64_t head = (~<uint64_t>0) << (first & 63), tail = (~<uint64_t>0) >> (63 - (last & 63))
    bits_reach(bits, high)
    if low == high:
        bits.words[low] |= head & tail
        return
    bits.words[low] |= head
    memset(bits.words + low + 1, 0xff, (high - low - 1) * sizeof(uint64_t))
    bits.words[high] |= tail


cdef inline bint bits_has(const Bits* bits, int cpu) noexcept nogil:
    return (cpu >> 6) < bits.used and (bits.words[cpu >> 6] >> (cpu & 63)) & 1


cdef inline bint has(CpuSet cpus, int cpu) noexcept:
    return (cpu >> 6) < cpus.used and (cpus.words[cpu >> 6] >> (cpu & 63)) & 1


cdef inline int next_cpu(CpuSet cpus, int start) noexcept:
    """The lowest member from `start` on, or -1."""
    cdef int index = start >> 6
    if index >= cpus.used:
        return -1
    cdef uint64_t word = cpus.words[index] & ((~<uint64_t>0) << (start & 63))
    while not word:
        index += 1
        if index == cpus.used:
            return -1
        word = cpus.words[index]
    return (index << 6) + op_lowest_bit(word)
