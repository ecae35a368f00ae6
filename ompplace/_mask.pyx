"""Parsers for CPU masks: the kernel's two strict forms, and all that people type."""

cimport cython
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from ompplace._cpuset cimport MAX_CPUS, Bits, CpuSet, bits_add, bits_add_range, bits_reach, freeze


cdef extern from "Python.h":
    bint PyUnicode_IS_ASCII(object text)

cdef enum:
    MAX_TEXT = 1 << 20

cdef enum HexResult:
    HEX_OK
    HEX_BAD_DIGIT
    HEX_NO_DIGITS
    HEX_LONG_GROUP
    HEX_PAST_LIMIT

PAST_LIMIT = "past the limit of 65,536 CPUs, numbered 0 to 65535"
NOT_A_LIST = "not a CPU list; write numbers and ranges such as 0-3,8"
HEX_FAULTS = {
    HEX_BAD_DIGIT: "not a hex digit; a hex mask looks like 0xf0",
    HEX_NO_DIGITS: "no digits; a hex mask looks like 0xf0",
    HEX_LONG_GROUP: "a group between commas holds 32 bits, so at most 8 hex digits",
    HEX_PAST_LIMIT: PAST_LIMIT,
}
# What word processors, chat tools and input methods put in place of the ASCII character.
LOOK_ALIKES = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\ufeff\u200b\u200e\u200f", " "),
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    "\u3001": ",",
}


def parse_mask(text, *, bint hex=False):
    """Read a CPU list (`0-3,8`, `0-7:2`, `0-7,^3`), a hex mask (`0xf0`) or OpenMP places (`{0:4}`).

    The kernel's bare hex (`00000011`) could also be a list, so it is read only with `hex=True`.
    Returns a CpuSet. Raises ValueError, which names the part that is wrong, and TypeError for no text.

    >>> sorted(parse_mask("0-2,8")), str(parse_mask("{0}:3:2")), str(parse_mask("11", hex=True))
    ([0, 1, 2, 8], '0,2,4', '0,4')
    """
    cdef Bits bits
    cdef Py_ssize_t size
    cdef const char* data
    if not isinstance(text, str):
        raise TypeError(f"parse_mask takes text such as '0-3,8', not {type(text).__name__}")
    if len(text) > MAX_TEXT:
        raise ValueError(f"a CPU mask of {len(text):,} characters is past the limit of {MAX_TEXT:,}")
    if not hex and PyUnicode_IS_ASCII(text):
        data = PyUnicode_AsUTF8AndSize(text, &size)
        if scan_kernel_list(data, size, &bits):
            return freeze(&bits)
    return Parser(text).parse(hex)


cdef inline bint is_digit(char letter) noexcept nogil:
    return c"0" <= letter <= c"9"


cdef inline int hex_value(char letter) noexcept nogil:
    if is_digit(letter):
        return letter - c"0"
    letter |= 32
    return letter - c"a" + 10 if c"a" <= letter <= c"f" else -1


cdef inline const char* scan_cpu(const char* at, int* cpu) noexcept nogil:
    """Read one to five digits. Leaves `cpu` past the limit when there is no valid number."""
    cdef unsigned int value = <unsigned char>at[0] - <unsigned int>48, digit
    cdef int length
    cpu[0] = MAX_CPUS
    if value > 9:
        return at
    for length in range(1, 6):
        digit = <unsigned char>at[length] - <unsigned int>48
        if digit > 9:
            cpu[0] = value
            return at + length
        value = value * 10 + digit
    return at


cdef bint scan_kernel_list(const char* text, Py_ssize_t size, Bits* bits) noexcept nogil:
    """Read exactly `0-3,8`. The character at `size` must exist and be no digit."""
    cdef const char* end = text + size
    cdef int first, last
    bits.used = 0
    if not size:
        return True
    while True:
        text = scan_cpu(text, &first)
        if first >= MAX_CPUS:
            return False
        if text[0] == c"-" and text < end:
            text = scan_cpu(text + 1, &last)
            if last >= MAX_CPUS or last < first:
                return False
            bits_add_range(bits, first, last)
        else:
            bits_add(bits, first)
        if text >= end or text[0] != c",":
            return text == end
        text += 1


cdef int scan_hex(const char* text, Py_ssize_t size, Bits* bits, Py_ssize_t* fault) noexcept nogil:
    """Read one hex number, or 32-bit groups between commas. `fault` gets the offending span."""
    cdef Py_ssize_t end = size, start, first, index, bit, group = 0
    cdef int value
    bits.used = 0
    while True:
        start = end
        while start and text[start - 1] != c",":
            start -= 1
        fault[0], fault[1] = start, end
        first = start
        while first < end and text[first] == c" ":
            first += 1
        if end - first >= 2 and text[first] == c"0" and (text[first + 1] | 32) == c"x":
            first += 2
            if first == end:
                return HEX_NO_DIGITS
        # hwloc leaves a zero group in the middle empty. At either end it is a cut-off mask.
        if first == end and (not start or end == size):
            return HEX_NO_DIGITS
        for index in range(end - 1, first - 1, -1):
            value = hex_value(text[index])
            bit = group * 32 + (end - 1 - index) * 4
            if value < 0:
                fault[0], fault[1] = index, index + 1
                return HEX_BAD_DIGIT
            if end - index > 8 and (start or group):
                return HEX_LONG_GROUP
            if value:
                if bit >= MAX_CPUS:
                    return HEX_PAST_LIMIT
                bits_reach(bits, <int>(bit >> 6))
                bits.words[bit >> 6] |= (<uint64_t>value) << (bit & 63)
        if not start:
            return HEX_OK
        end = start - 1
        group += 1


cdef str plain_letter(str letter):
    if letter.isascii():
        return letter
    if letter.isspace():
        return " "
    if "\uff01" <= letter <= "\uff5e":
        return chr(ord(letter) - 0xfee0)
    return LOOK_ALIKES.get(letter, "?")


@cython.final
@cython.internal
cdef class Parser:
    """The forgiving parser. It works on an ASCII copy whose positions match the original's."""

    cdef str original
    cdef bytes plain
    cdef const char* text
    cdef Py_ssize_t at, end
    cdef Bits bits

    def __cinit__(self, original):
        self.original = str.__str__(original)
        if self.original.isascii():
            self.plain = self.original.encode("ascii")
        else:
            self.plain = "".join([plain_letter(letter) for letter in self.original]).encode("ascii")
        self.text = self.plain
        self.end = len(self.plain)

    cdef CpuSet parse(self, bint hex):
        self.unwrap()
        bar = self.plain.find(b"|")
        if bar >= 0:
            self.fail(bar, bar + 1, "a bar separates workers, which makes a map and not a mask; use --map")
        if self.at == self.end:
            return freeze(&self.bits)
        if hex or self.plain[self.at:self.at + 2].lower() == b"0x":
            self.read_hex()
        elif self.peek() == c"{":
            self.read_places()
        else:
            self.read_list()
        return freeze(&self.bits)

    cdef int fail(self, Py_ssize_t start, Py_ssize_t stop, str why) except -1:
        stop = min(max(stop, start + 1), start + 30)
        left = max(0, start - 20)
        before = ("..." if left else "") + repr(self.original[left:start])[1:-1]
        culprit = repr(self.original[start:stop])[1:-1]
        after = repr(self.original[stop:stop + 20])[1:-1] + ("..." if stop + 20 < len(self.original) else "")
        raise ValueError(
            f"bad CPU mask at '{culprit}': {why}\n  {before}{culprit}{after}\n"
            f"  {' ' * len(before)}{'^' * max(1, len(culprit))}"
        )

    cdef void unwrap(self) noexcept:
        """Drop the white space, quotes and brackets around a pasted value."""
        cdef char first, last
        while True:
            self.peek()
            while self.end > self.at and self.text[self.end - 1] in b" \t\r\n\0":
                self.end -= 1
            if self.end - self.at < 2:
                return
            first, last = self.text[self.at], self.text[self.end - 1]
            if not (first == last and first in b"'\"`" or first == c"[" and last == c"]"
                    or first == c"(" and last == c")"):
                return
            self.at += 1
            self.end -= 1

    cdef char peek(self) noexcept:
        """The next character that is not white space, or 0 at the end."""
        while self.at < self.end and self.text[self.at] in b" \t\r\n":
            self.at += 1
        return self.text[self.at] if self.at < self.end else 0

    cdef bint take(self, char letter) noexcept:
        if self.peek() != letter:
            return False
        self.at += 1
        return True

    cdef int number(self, Py_ssize_t item, str missing, int limit=MAX_CPUS - 1) except -1:
        """Read a number. If there is none, blame the item from `item` on with `missing`."""
        cdef int value = 0
        if not is_digit(self.peek()):
            self.fail(item, min(self.at + 1, self.end), missing)
        cdef Py_ssize_t start = self.at
        while self.at < self.end and is_digit(self.text[self.at]):
            value = min(value * 10 + (self.text[self.at] - c"0"), MAX_CPUS + 1)
            self.at += 1
        if value > limit:
            self.fail(start, self.at, PAST_LIMIT)
        return value

    cdef int read_hex(self) except -1:
        cdef Py_ssize_t fault[2]
        cdef int result = scan_hex(self.text + self.at, self.end - self.at, &self.bits, fault)
        if result != HEX_OK:
            self.fail(self.at + fault[0], self.at + fault[1], HEX_FAULTS[result])
        return 0

    cdef int refuse_word(self) except -1:
        """Name the mistake if the word that starts here is anything but a plain number."""
        cdef Py_ssize_t stop = self.at
        cdef bint digits = True, hex_digits = True
        while stop < self.end and c"0" <= self.text[stop] <= c"z" and self.text[stop] not in b":;^":
            digits &= is_digit(self.text[stop])
            hex_digits &= hex_value(self.text[stop]) >= 0
            stop += 1
        if digits and stop - self.at >= 8 and self.text[self.at] == c"0":
            self.fail(self.at, stop, "this looks like the kernel's hex form, which as a list would name "
                      "other CPUs; to read it as hex put 0x in front, or pass hex=True")
        if not digits:
            self.fail(self.at, stop, "a hex mask starts with 0x" if hex_digits else NOT_A_LIST)
        return 0

    cdef int read_list(self) except -1:
        cdef Bits excluded
        cdef Py_ssize_t first_caret = -1
        cdef int index
        excluded.used = 0
        while True:
            while self.take(c","):
                pass
            if self.at == self.end:
                break
            if self.take(c"^"):
                first_caret = self.at - 1 if first_caret < 0 else first_caret
                self.read_range(&excluded)
            else:
                self.read_range(&self.bits)
        if first_caret >= 0 and not self.bits.used:
            self.fail(first_caret, first_caret + 1, "nothing to exclude from; write it as in 0-7,^3")
        for index in range(min(self.bits.used, excluded.used)):
            self.bits.words[index] &= ~excluded.words[index]
        return 0

    cdef int read_range(self, Bits* bits) except -1:
        cdef int first, last, taken = 1, stride = 1
        cdef char letter = self.peek()
        cdef Py_ssize_t start = self.at
        if letter == c"-":
            self.fail(start, start + 1, "the range has no start; write it as in 0-3")
        self.refuse_word()
        first = last = self.number(start, NOT_A_LIST)
        if self.take(c"-"):
            last = self.number(start, "the range has no end; write it as in 0-3")
            if last < first:
                self.fail(start, self.at, f"the range runs backwards; write {last}-{first}")
            if self.peek() == c"-":
                self.fail(self.at, self.at + 1, "a second dash; a range has two ends, as in 0-3")
            if self.take(c":"):
                stride = self.number(start, "the stride is missing; write it as in 0-7:2", MAX_CPUS)
                if self.take(c"/"):
                    taken = stride
                    stride = self.number(start, "the group size is missing, as in 0-9:2/4", MAX_CPUS)
                if not stride or not taken:
                    self.fail(start, self.at, "a stride of zero; it must be 1 or more, as in 0-7:2")
                if taken > stride:
                    self.fail(start, self.at, f"cannot take {taken} CPUs of every {stride}")
        elif self.peek() == c":":
            self.fail(start, self.at + 1, "a stride needs a range, as in 0-7:2; a count needs braces: {0:4}")
        elif self.peek() == c".":
            self.fail(self.at, self.at + 2, "ranges are written 0-3, and CPUs are separated by commas")
        if taken == stride:
            bits_add_range(bits, first, last)
            return 0
        cdef int whole = (last + 1 - first) // stride
        if whole:
            add_spaced(bits, first, first + taken - 1, whole, stride)
            first += whole * stride
        if first <= last:
            bits_add_range(bits, first, min(first + taken - 1, last))
        return 0

    cdef (int, int) read_repeat(self, Py_ssize_t start, int low, int high) except *:
        """Read an optional `:count:stride` that repeats the CPUs from `low` to `high`."""
        cdef int count = 1, stride = 1
        if self.take(c":"):
            count = self.number(start, "the count is missing; write it as in {0:4}", MAX_CPUS)
            if not count:
                self.fail(start, self.at, "a count of zero; it must be 1 or more")
            if self.take(c":"):
                stride = -1 if self.take(c"-") else 1
                stride *= self.number(start, "the stride is missing; write it as in {0:4:2}")
        if low + <long long>(count - 1) * stride < 0:
            self.fail(start, self.at, "this runs below CPU 0")
        if high + <long long>(count - 1) * stride >= MAX_CPUS:
            self.fail(start, self.at, PAST_LIMIT)
        return count if stride else 1, stride

    cdef int read_places(self) except -1:
        while self.at < self.end:
            self.read_place()
            while self.take(c","):
                pass
        return 0

    cdef int read_place(self) except -1:
        cdef Bits place
        cdef Py_ssize_t start = self.at, item
        cdef int cpu, count, stride, low = MAX_CPUS, high = 0
        place.used = 0
        if not self.take(c"{"):
            self.fail(start, start + 1, "a place is written in braces, as in {0},{1}")
        while True:
            self.peek()
            item = self.at
            cpu = self.number(item, "a place holds CPU numbers, as in {0,1}")
            if self.peek() == c"-":
                self.fail(self.at, self.at + 1, "OMP_PLACES has no dash; 0-3 is written {0:4}")
            count, stride = self.read_repeat(item, cpu, cpu)
            add_spaced(&place, cpu, cpu, count, stride)
            low = min(low, cpu, cpu + (count - 1) * stride)
            high = max(high, cpu, cpu + (count - 1) * stride)
            if self.take(c"}"):
                break
            if not self.take(c","):
                self.fail(start, self.at, "the place is not closed; end it with }")
        count, stride = self.read_repeat(start, low, high)
        add_repeated(&self.bits, &place, low, high, count, stride)
        return 0


cdef void add_spaced(Bits* bits, int first, int last, int count, int stride) noexcept nogil:
    """Add a range `count` times, `stride` apart."""
    cdef Bits pattern
    cdef int step
    if count <= 256:
        for step in range(count):
            bits_add_range(bits, first + step * stride, last + step * stride)
        return
    pattern.used = 0
    bits_add_range(&pattern, first, last)
    add_repeated(bits, &pattern, first, last, count, stride)


cdef void add_repeated(Bits* bits, Bits* pattern, int low, int high, int count, int stride) noexcept nogil:
    """Add `pattern` `count` times. It doubles in each step, so a short text cannot ask for much work."""
    cdef Bits copy
    cdef int done = 1, more
    while done < count:
        more = min(done, count - done)
        memcpy(copy.words + (low >> 6), pattern.words + (low >> 6), ((high >> 6) - (low >> 6) + 1) * 8)
        add_shifted(pattern, &copy, low, high, more * stride)
        low, high, done = min(low, low + more * stride), max(high, high + more * stride), done + more
    add_shifted(bits, pattern, low, high, 0)


cdef void add_shifted(Bits* bits, const Bits* source, int low, int high, int shift) noexcept nogil:
    """Add `source`, whose members span `low` to `high`, moved by `shift`: a word at a time."""
    cdef int index, target, offset = shift & 63
    cdef uint64_t word
    bits_reach(bits, (high + shift) >> 6)
    for index in range(low >> 6, (high >> 6) + 1):
        word = source.words[index]
        target = index + (shift - offset) // 64
        if word << offset:
            bits.words[target] |= word << offset
        if offset and word >> (64 - offset):
            bits.words[target + 1] |= word >> (64 - offset)
