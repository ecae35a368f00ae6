"""The bit set. Words are only ever shifted, so neither byte order nor word size matters."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_Index
from cpython.object cimport Py_EQ, Py_GE, Py_GT, Py_LE, Py_LT, Py_NE, PyObject_RichCompare
from cpython.unicode cimport PyUnicode_DecodeASCII
from libc.stdint cimport uint64_t
from libc.string cimport memcmp, memcpy

# CPython 3.10 to 3.14 load this module at every start. `collections.abc` would add an import to a launch.
from _collections_abc import Set

cdef enum Operation:
    AND
    OR
    XOR
    MINUS

cdef enum:
    # Longer place lists use intervals: one environment string holds only 131,071 bytes.
    PLAIN_PLACES = 256

cdef char DIGIT_PAIRS[200]
cdef int pair
for pair in range(100):
    DIGIT_PAIRS[2 * pair] = c"0" + pair // 10
    DIGIT_PAIRS[2 * pair + 1] = c"0" + pair % 10


@cython.final
@cython.freelist(64)
cdef class CpuSet:
    """An immutable set of CPU numbers from 0 to 65,535, interchangeable with a frozenset.

    It is made from any iterable of such numbers, and raises ValueError or TypeError for anything else.

    >>> cpus = CpuSet([0, 1, 2, 3, 5])
    >>> str(cpus), cpus.hex(), cpus == {0, 1, 2, 3, 5}
    ('0-3,5', '0x2f', True)
    >>> (cpus - {1, 2}).places()
    '{0},{3},{5}'
    """

    def __cinit__(self, cpus=None):
        # Filled here and not in __init__, which anyone could call again.
        cdef Bits bits
        if cpus is None:
            return
        if isinstance(cpus, (str, bytes)):
            raise TypeError(f"CpuSet takes CPU numbers, not the text {cpus!r}; use parse_mask for text")
        bits.used = 0
        for item in cpus:
            number = PyNumber_Index(item)
            if not 0 <= number < MAX_CPUS:
                raise ValueError(f"CPU {number} is out of range: CPUs are numbered 0 to 65535")
            bits_add(&bits, number)
        store(self, &bits)

    def __dealloc__(self):
        PyMem_Free(self.words)

    cdef int count(self) noexcept:
        cdef int index, total = 0
        for index in range(self.used):
            if self.words[index]:
                total += op_count_bits(self.words[index])
        return total

    cdef int last(self) noexcept:
        if not self.used:
            return -1
        cdef int cpu = self.used * 64 - 1
        while not has(self, cpu):
            cpu -= 1
        return cpu

    def _lowest(self):
        return next_cpu(self, 0)

    def __len__(self):
        return self.count()

    def __bool__(self):
        return self.used > 0

    def __iter__(self):
        cdef int cpu = next_cpu(self, 0)
        while cpu >= 0:
            yield cpu
            cpu = next_cpu(self, cpu + 1)

    def __contains__(self, item):
        cdef int cpu = as_cpu(item)
        return cpu >= 0 and has(self, cpu)

    def __hash__(self):
        if not self.cached_hash:
            self.cached_hash = hash(frozenset(self))
        return self.cached_hash

    def __richcmp__(self, other, int op):
        if not isinstance(other, CpuSet):
            if not isinstance(other, Set):
                return NotImplemented
            return PyObject_RichCompare(frozenset(self), frozenset(other), op)
        cdef CpuSet that = other
        cdef bint same = self.used == that.used and (
            not self.used or memcmp(self.words, that.words, self.used * sizeof(uint64_t)) == 0
        )
        if op == Py_EQ or op == Py_NE:
            return same == (op == Py_EQ)
        if same:
            return op == Py_LE or op == Py_GE
        if op == Py_LE or op == Py_LT:
            return inside(self, that)
        return (op == Py_GE or op == Py_GT) and inside(that, self)

    def __and__(self, other):
        return operate(self, other, AND)

    def __or__(self, other):
        return operate(self, other, OR)

    def __xor__(self, other):
        return operate(self, other, XOR)

    def __sub__(self, other):
        return operate(self, other, MINUS)

    # As between set and frozenset, the left operand decides the result's type.
    def __rand__(self, other):
        return other & frozenset(self) if isinstance(other, Set) else NotImplemented

    def __ror__(self, other):
        return other | frozenset(self) if isinstance(other, Set) else NotImplemented

    def __rxor__(self, other):
        return other ^ frozenset(self) if isinstance(other, Set) else NotImplemented

    def __rsub__(self, other):
        return other - frozenset(self) if isinstance(other, Set) else NotImplemented

    def union(self, *others):
        return fold(self, others, OR)

    def intersection(self, *others):
        return fold(self, others, AND)

    def difference(self, *others):
        return fold(self, others, MINUS)

    def symmetric_difference(self, other):
        return fold(self, (other,), XOR)

    def isdisjoint(self, other):
        cdef CpuSet that = operand(other, AND)
        cdef int index
        for index in range(min(self.used, that.used)):
            if self.words[index] & that.words[index]:
                return False
        return True

    def issubset(self, other):
        return inside(self, operand(other, AND))

    def issuperset(self, other):
        if isinstance(other, CpuSet):
            return inside(other, self)
        return frozenset(self).issuperset(other)

    def copy(self):
        return self

    def __reduce__(self):
        from ompplace._mask import parse_mask
        return parse_mask, (str(self),)

    def __str__(self):
        return format_list(self)

    def __repr__(self):
        return f"parse_mask('{format_list(self)}')"

    def __format__(self, str spec):
        if spec == "hex":
            return self.hex()
        if spec == "places":
            return self.places()
        return format(format_list(self), "" if spec == "list" else spec)

    def hex(self, *, bint kernel=False):
        """The mask as `0x2f`, or with `kernel=True` in the kernel's 32-bit groups, `0000002f`."""
        cdef int digits = max(1, (self.last() + 4) // 4), digit, nibble
        cdef Py_ssize_t size = 0
        cdef char text[MAX_WORDS * 18 + 2]
        cdef const char* alphabet = b"0123456789abcdef"
        if kernel:
            digits = (digits + 7) // 8 * 8
        else:
            text[0], text[1], size = c"0", c"x", 2
        for digit in range(digits - 1, -1, -1):
            nibble = (self.words[digit >> 4] >> (digit & 15) * 4) & 15 if self.used else 0
            text[size] = alphabet[nibble]
            size += 1
            if kernel and digit and digit % 8 == 0:
                text[size] = c","
                size += 1
        return PyUnicode_DecodeASCII(text, size, NULL)

    def places(self, *, bint wide_first=False):
        """One OpenMP place per CPU. With `wide_first` the first place is the whole set."""
        return format_places(self, wide_first)

    def to_numpy(self, size=None):
        """A boolean array indexed by CPU number, `size` long or just long enough."""
        import numpy
        if size is None:
            size = self.last() + 1
        elif size <= self.last():
            raise ValueError(f"size {size} leaves out CPU {self.last()}; use at least {self.last() + 1}")
        array = numpy.zeros(size, dtype=bool)
        array[list(self)] = True
        return array


Set.register(CpuSet)


cdef int store(CpuSet target, const Bits* bits) except -1:
    cdef int used = bits.used
    while used and not bits.words[used - 1]:
        used -= 1
    if used:
        target.words = <uint64_t*>PyMem_Malloc(used * sizeof(uint64_t))
        if not target.words:
            raise MemoryError()
        memcpy(target.words, bits.words, used * sizeof(uint64_t))
        target.used = used
    return 0


cdef CpuSet freeze(const Bits* bits):
    cdef CpuSet result = CpuSet.__new__(CpuSet)
    store(result, bits)
    return result


cdef int as_cpu(object item) except -2:
    """The CPU that a frozenset would find equal to `item` (so 1.0 and True count), or -1."""
    if isinstance(item, (set, CpuSet)):
        return -1
    cdef Py_hash_t code = hash(item)
    return <int>code if 0 <= code < MAX_CPUS and item == code else -1


cdef CpuSet operand(object other, Operation operation):
    if isinstance(other, CpuSet):
        return other
    if operation == OR or operation == XOR:
        return CpuSet(iter(other))
    # What is no CPU cannot reach an intersection or a difference, so it is no error.
    cdef Bits bits
    cdef int cpu
    bits.used = 0
    for item in other:
        cpu = as_cpu(item)
        if cpu >= 0:
            bits_add(&bits, cpu)
    return freeze(&bits)


cdef object operate(CpuSet left, object right, Operation operation):
    if not isinstance(right, CpuSet) and not isinstance(right, Set):
        return NotImplemented
    return fold(left, (right,), operation)


cdef CpuSet fold(CpuSet first, tuple others, Operation operation):
    cdef Bits bits
    cdef CpuSet that
    cdef int index
    bits.used = first.used
    if first.used:
        memcpy(bits.words, first.words, first.used * sizeof(uint64_t))
    for other in others:
        that = operand(other, operation)
        if operation == AND:
            bits.used = min(bits.used, that.used)
            for index in range(bits.used):
                bits.words[index] &= that.words[index]
        elif operation == MINUS:
            for index in range(min(bits.used, that.used)):
                bits.words[index] &= ~that.words[index]
        else:
            bits_reach(&bits, that.used - 1)
            for index in range(that.used):
                if operation == OR:
                    bits.words[index] |= that.words[index]
                else:
                    bits.words[index] ^= that.words[index]
    return freeze(&bits)


cdef bint inside(CpuSet small, CpuSet large) noexcept:
    cdef int index
    if small.used > large.used:
        return False
    for index in range(small.used):
        if small.words[index] & ~large.words[index]:
            return False
    return True


cdef inline char* put_number(char* out, unsigned int number) noexcept nogil:
    cdef unsigned int high = number // 100
    if number < 10:
        out[0] = c"0" + number
        return out + 1
    if high >= 100:
        out[0] = c"0" + high // 100
        memcpy(out + 1, DIGIT_PAIRS + 2 * (high % 100), 2)
        out += 3
    elif high >= 10:
        memcpy(out, DIGIT_PAIRS + 2 * high, 2)
        out += 2
    elif high:
        out[0] = c"0" + high
        out += 1
    memcpy(out, DIGIT_PAIRS + 2 * (number % 100), 2)
    return out + 2


cdef inline char* put(char* out, char before, unsigned int number) noexcept nogil:
    out[0] = before
    return put_number(out + 1, number)


cdef str format_list(CpuSet cpus):
    cdef char small[4096]
    cdef char* text = small
    cdef char* out
    cdef int index, bit
    cdef uint64_t word, below, above, starts, edges
    if not cpus.used:
        return ""
    # Two of every three CPUs at most are printed, in six characters each.
    if cpus.used * 264 > <int>sizeof(small):
        text = <char*>PyMem_Malloc(cpus.used * 264)
        if not text:
            raise MemoryError()
    out = text
    index = 0
    while index < cpus.used:
        word = cpus.words[index]
        below = (word << 1) | (cpus.words[index - 1] >> 63 if index else 0)
        above = (word >> 1) | (cpus.words[index + 1] << 63 if index + 1 < cpus.used else 0)
        starts = word & ~below
        edges = word & ~(below & above)
        while edges:
            bit = op_lowest_bit(edges)
            out = put(out, c"," if (starts >> bit) & 1 else c"-", (index << 6) + bit)
            edges &= edges - 1
        index += 1
        if word >> 63:  # The whole words inside a run have nothing to print.
            while index + 1 < cpus.used and not ~(cpus.words[index] & cpus.words[index + 1]):
                index += 1
    try:
        return PyUnicode_DecodeASCII(text + 1, out - text - 1, NULL)
    finally:
        if text != small:
            PyMem_Free(text)


cdef char* put_places(char* out, CpuSet cpus, int cpu, bint braces, bint intervals) noexcept:
    """Write the members from `cpu` on, each after a comma, folding even runs if `intervals`."""
    cdef int following, stride, length
    while cpu >= 0:
        following = next_cpu(cpus, cpu + 1)
        stride, length = following - cpu, 1
        while intervals and following >= 0 and following == cpu + length * stride:
            length += 1
            following = next_cpu(cpus, following + 1)
        if braces:
            out[0] = c","
            out = put(out + 1, c"{", cpu)
            out[0] = c"}"
            out += 1
        else:
            out = put(out, c",", cpu)
        if length > 2:
            out = put(put(out, c":", length), c":", stride)
            cpu = following
        else:
            cpu = next_cpu(cpus, cpu + 1)
    return out


cdef str format_places(CpuSet cpus, bint wide_first):
    cdef int count = cpus.count(), first = next_cpu(cpus, 0)
    if not count:
        return ""
    cdef char* text = <char*>PyMem_Malloc(count * 14 + 8)
    if not text:
        raise MemoryError()
    cdef char* out = text
    if wide_first:
        out = put_places(text + 1, cpus, first, False, count > PLAIN_PLACES)
        text[1], out[0] = c"{", c"}"
        out += 1
        first = next_cpu(cpus, first + 1)
    out = put_places(out, cpus, first, True, count > PLAIN_PLACES)
    try:
        return PyUnicode_DecodeASCII(text + 1, out - text - 1, NULL)
    finally:
        PyMem_Free(text)
