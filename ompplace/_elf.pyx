"""Reads what the loader reads of an ELF file, in a few small reads, without trusting any of it."""

cimport cython
from libc.errno cimport errno
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, malloc, qsort
from libc.string cimport memchr, memcmp, strncmp

import os


cdef extern from "_platform.h" nogil:
    int OP_CWD
    int op_open(int folder, const char* path)
    Py_ssize_t op_read_at(int file, void* buffer, size_t size, uint64_t offset)
    void op_close(int file)

cdef extern from "Python.h":
    bytes PyUnicode_EncodeFSDefault(object text)
    str PyUnicode_DecodeFSDefaultAndSize(const char* text, Py_ssize_t size)

cdef enum:
    WINDOW = 4096
    MAX_SEGMENTS = 64
    MAX_ENTRIES = 4096
    MAX_SYMBOLS = 1 << 22
    PT_LOAD = 1
    PT_DYNAMIC = 2
    PT_INTERP = 3
    DT_NEEDED = 1
    DT_PLTRELSZ = 2
    DT_HASH = 4
    DT_STRTAB = 5
    DT_SYMTAB = 6
    DT_RELA = 7
    DT_RELASZ = 8
    DT_SONAME = 14
    DT_RPATH = 15
    DT_JMPREL = 23
    DT_RUNPATH = 29
    DT_GNU_HASH = 0x6ffffef5
    DT_VERSYM = 0x6ffffff0
    DT_RELACOUNT = 0x6ffffff9
    DT_VERDEF = 0x6ffffffc
    DT_VERNEED = 0x6ffffffe

cdef struct Segment:
    uint64_t address, offset, size


@cython.final
cdef class Elf:
    """One file's dynamic section. `identity` is its class, byte order and machine.

    `version_needs` covers only libraries with "omp" in their name. `mentions_openmp` says whether
    there is one, or the file's own name has it.
    """

    cdef readonly str path, interpreter, soname, rpath, runpath
    cdef readonly tuple identity
    cdef readonly list needed, versions
    cdef readonly dict version_needs
    cdef readonly bint mentions_openmp

    def symbols(self, bint defined):
        """The OpenMP symbols that the file defines, or else needs, each with its version or None."""
        return self.opened().symbols(defined)

    def slots(self):
        """Each OpenMP function that the file needs, and how far from the file's start the loader puts its
        address. Only in 64-bit files."""
        return self.opened().slots()

    cdef Image opened(self):
        cdef Image image = Image(self.path)
        if not image.parse(Elf.__new__(Elf)):
            raise ValueError("it changed while it was being read")
        return image


def read_elf(str path):
    """Read a file, or return None if it is not ELF. Raises OSError, or ValueError if it is damaged."""
    cdef Elf elf = Elf.__new__(Elf)
    elf.path = path
    return elf if Image(path).parse(elf) else None


@cython.final
@cython.internal
cdef class Image:
    """An open file, read through one window."""

    cdef int file, word, segment_count
    cdef bint big_endian
    cdef uint64_t window_start, window_size
    cdef uint64_t strings, symbol_table, versym, sysv_hash, gnu_hash
    cdef uint64_t calls, calls_size, relocations, relocations_size, relative_count
    cdef int machine
    cdef dict version_names
    cdef Segment segments[MAX_SEGMENTS]
    cdef unsigned char window[WINDOW]

    def __cinit__(self, str path):
        cdef int code
        self.file = -1
        cdef bytes encoded = PyUnicode_EncodeFSDefault(path)
        self.file = op_open(OP_CWD, encoded)
        if self.file < 0:
            code = errno
            raise OSError(code, os.strerror(code), path)
        self.version_names = {}

    def __dealloc__(self):
        if self.file >= 0:
            op_close(self.file)

    cdef void slide(self, uint64_t offset) noexcept:
        self.window_start = offset
        self.window_size = max(0, op_read_at(self.file, self.window, WINDOW, offset))

    cdef const unsigned char* view(self, uint64_t offset, uint64_t size) except NULL:
        if offset < self.window_start or offset - self.window_start > WINDOW or (
            offset - self.window_start + size > self.window_size
        ):
            # From a little before, since tables are not read strictly forwards.
            self.slide(offset - offset % 1024)
            if offset % 1024 + size > self.window_size:
                raise ValueError("it is cut off")
        return self.window + (offset - self.window_start)

    cdef uint64_t number(self, uint64_t offset, int size) except? 0xdead:
        cdef const unsigned char* data = self.view(offset, size)
        cdef uint64_t value = 0
        cdef int index
        for index in range(size):
            value = value << 8 | data[index if self.big_endian else size - 1 - index]
        return value

    cdef str text(self, uint64_t offset):
        cdef const char* start = <const char*>self.view(offset, 1)
        cdef const char* end = <const char*>memchr(start, 0, self.window_start + self.window_size - offset)
        if end:
            return PyUnicode_DecodeFSDefaultAndSize(start, end - start)
        # Run paths from Spack and Nix can be many windows long.
        data = b""
        while len(data) < 1 << 20:
            self.slide(offset + len(data))
            if not self.window_size:
                break
            data += self.window[:self.window_size]
            if memchr(self.window, 0, self.window_size):
                return os.fsdecode(data.partition(b"\0")[0])
        raise ValueError("a name in it has no end")

    cdef uint64_t locate(self, uint64_t address) except? 0xdead:
        """The file offset of a loaded address."""
        cdef int index
        for index in range(self.segment_count):
            if address - self.segments[index].address < self.segments[index].size:
                return address - self.segments[index].address + self.segments[index].offset
        raise ValueError("a table in it lies outside every segment")

    cdef bint parse(self, Elf elf) except -1:
        cdef uint64_t headers, entry, kind, dynamic = 0, end = 0
        cdef int index, step
        cdef Segment segment
        self.slide(0)
        if self.window_size < 4 or memcmp(self.window, b"\x7fELF", 4):
            return False
        self.view(0, 52)
        if self.window[4] not in (1, 2) or self.window[5] not in (1, 2):
            raise ValueError("its header is damaged")
        self.word, self.big_endian = 4 * self.window[4], self.window[5] == 2
        self.machine = self.number(18, 2)
        elf.identity = (self.word * 8, self.window[5], self.machine)
        elf.needed, elf.versions, elf.version_needs = [], [], {}
        headers = self.number(24 + self.word, self.word)
        step = self.number(30 + 3 * self.word, 2)
        for index in range(<int>self.number(32 + 3 * self.word, 2)):
            entry = headers + <uint64_t>index * step
            kind = self.number(entry, 4)
            segment.offset = self.number(entry + self.word, self.word)
            segment.address = self.number(entry + 2 * self.word, self.word)
            segment.size = self.number(entry + 4 * self.word, self.word)
            if kind == PT_LOAD and segment.size and self.segment_count < MAX_SEGMENTS:
                self.segments[self.segment_count] = segment
                self.segment_count += 1
                end = max(end, segment.offset + segment.size)
            elif kind == PT_DYNAMIC and segment.size:
                dynamic = segment.offset
            elif kind == PT_INTERP and segment.size:
                elf.interpreter = self.text(segment.offset)
        if dynamic:
            self.parse_dynamic(elf, dynamic)
        # Preloading a runtime that is cut off after its tables would kill the worker with SIGBUS.
        if elf.versions and end:
            self.view(end - 1, 1)
        return True

    cdef int parse_dynamic(self, Elf elf, uint64_t entry) except -1:
        cdef uint64_t tag, value, definitions = 0, needs = 0
        cdef list names = []
        for _ in range(MAX_ENTRIES):
            tag, value = self.number(entry, self.word), self.number(entry + self.word, self.word)
            entry += 2 * self.word
            if not tag:
                break
            if tag in (DT_NEEDED, DT_SONAME, DT_RPATH, DT_RUNPATH):
                names.append((tag, value))
            elif tag == DT_STRTAB:
                self.strings = self.locate(value)
            elif tag == DT_SYMTAB:
                self.symbol_table = value
            elif tag == DT_VERSYM:
                self.versym = value
            elif tag == DT_HASH:
                self.sysv_hash = value
            elif tag == DT_GNU_HASH:
                self.gnu_hash = value
            elif tag == DT_JMPREL:
                self.calls = value
            elif tag == DT_PLTRELSZ:
                self.calls_size = value
            elif tag == DT_RELA:
                self.relocations = value
            elif tag == DT_RELASZ:
                self.relocations_size = value
            elif tag == DT_RELACOUNT:
                self.relative_count = value
            elif tag == DT_VERDEF:
                definitions = value
            elif tag == DT_VERNEED:
                needs = value
        if not self.strings:
            raise ValueError("it has no string table")
        cdef bint needs_openmp = False
        for tag, value in names:
            name = self.text(self.strings + value)
            if tag == DT_NEEDED:
                elf.needed.append(name)
                needs_openmp |= "omp" in name
            elif tag == DT_SONAME:
                elf.soname = name
            elif tag == DT_RPATH:
                elf.rpath = name
            else:
                elf.runpath = name
        elf.mentions_openmp = needs_openmp or (elf.soname is not None and "omp" in elf.soname)
        if needs and needs_openmp:
            self.parse_needs(elf, self.locate(needs))
        if definitions and elf.soname and "omp" in elf.soname:
            self.parse_definitions(elf, self.locate(definitions))
        return 0

    cdef list chain(self, uint64_t entry, int link):
        """The offsets of a list's entries, each of which gives the step to the next at `link`."""
        cdef list entries = [entry]
        cdef uint64_t step = self.number(entry + link, 4)
        while step:
            if len(entries) == 512:
                raise ValueError("its version table has no end")
            entry += step
            entries.append(entry)
            step = self.number(entry + link, 4)
        return entries

    cdef int parse_needs(self, Elf elf, uint64_t first) except -1:
        cdef uint64_t entry, item, name
        # The whole table before any string: auditwheel moves the two far apart.
        found = [(self.number(entry + 4, 4),
                  [(self.number(item + 6, 2) & 0x7fff, self.number(item + 8, 4))
                   for item in self.chain(entry + self.number(entry + 8, 4), 12)])
                 for entry in self.chain(first, 12)]
        for file, items in found:
            library = self.text(self.strings + file)
            if "omp" in library:
                versions = elf.version_needs.setdefault(library, [])
                for index, name in items:
                    self.version_names[index] = self.text(self.strings + name)
                    versions.append(self.version_names[index])
        return 0

    cdef int parse_definitions(self, Elf elf, uint64_t first) except -1:
        cdef uint64_t entry
        # The base entry is left out: it only repeats the file's name from before any renaming.
        found = [(self.number(entry + 4, 2), self.number(entry + self.number(entry + 12, 4), 4))
                 for entry in self.chain(first, 16) if not self.number(entry + 2, 2) & 1]
        for index, name in found:
            self.version_names[index] = self.text(self.strings + name)
            elf.versions.append(self.version_names[index])
        return 0

    cdef uint64_t symbol_count(self, bint defined) except? 0xdead:
        """How much of the symbol table to read. A GNU hash table keeps undefined symbols first."""
        cdef uint64_t table, buckets, first, index, last = 0
        if not self.gnu_hash:
            if not self.sysv_hash:
                return 0
            table = self.locate(self.sysv_hash)
            # s390x is alone in having 64-bit entries here.
            return self.number(table + 8, 8) if self.machine == 22 and self.word == 8 else (
                self.number(table + 4, 4))
        table = self.locate(self.gnu_hash)
        buckets, first = self.number(table, 4), self.number(table + 4, 4)
        if not defined and first > 1:
            return first
        table += 16 + self.number(table + 8, 4) * self.word
        for index in range(min(buckets, <uint64_t>MAX_SYMBOLS)):
            last = max(last, self.number(table + 4 * index, 4))
        if last < first:
            # With nothing to hash the linker writes 1. The strings follow the symbols, and so bound them.
            table = self.locate(self.symbol_table)
            return (self.strings - table) // (8 + 2 * self.word) if self.strings > table else first
        while last < MAX_SYMBOLS and not self.number(table + 4 * (buckets + last - first), 4) & 1:
            last += 1
        return last + 1

    cdef bint may_name_openmp(self, uint64_t offset) except -1:
        """By its first letters, which spares making a string of nearly every name."""
        cdef const char* start = <const char*>self.view(offset, 1)
        cdef size_t size = min(<uint64_t>4, self.window_start + self.window_size - offset)
        return not (strncmp(start, b"GOMP", size) and strncmp(start, b"GOAC", size) and
                    strncmp(start, b"omp_", size) and strncmp(start, b"kmp_", size) and
                    strncmp(start, b"__km", size))

    cdef list openmp_symbols(self, bint defined):
        """Each one's index and name."""
        cdef uint64_t index, name, entry, table, size = 0, count = self.symbol_count(defined)
        cdef list named = []
        if count > MAX_SYMBOLS:
            raise ValueError("its symbol table has no end")
        table = self.locate(self.symbol_table) if count else 0
        cdef uint64_t* candidates = <uint64_t*>malloc((count + 1) * sizeof(uint64_t))  # name, then index
        if not candidates:
            raise MemoryError
        try:
            for index in range(1, count):
                entry = table + index * (8 + 2 * self.word)
                name = self.number(entry, 4)
                if (self.number(entry + (6 if self.word == 8 else 14), 2) != 0) == defined:
                    candidates[size] = name << 32 | index
                    size += 1
            # In the order of the names, so that the window passes over the strings once.
            qsort(candidates, size, sizeof(uint64_t), ascending)
            for entry in candidates[:size]:
                if self.may_name_openmp(self.strings + (entry >> 32)):
                    text = self.text(self.strings + (entry >> 32))
                    if text.startswith(("GOMP_", "GOACC_", "omp_", "kmp_", "__kmpc_")):
                        named.append((entry & 0xffffffffU, text))
        finally:
            free(candidates)
        return named

    cdef list slots(self):
        cdef uint64_t table, size, entry, index, step = 24  # an Elf64_Rela: the slot, the symbol, an addend
        cdef uint64_t start = self.segments[0].address - self.segments[0].offset
        cdef uint64_t unnamed = min(self.relative_count, self.relocations_size // step) * step
        cdef dict names = dict(self.openmp_symbols(False)) if self.word == 8 else {}
        cdef uint64_t last = max(names, default=0)
        cdef list found = []
        for table, size in ((self.calls, self.calls_size),
                            (self.relocations + unnamed, self.relocations_size - unnamed)):
            entry = self.locate(table) if size and names else 0
            for _ in range(size // step if names else 0):
                index = self.number(entry + 8, 8) >> 32
                if index <= last and index in names:
                    found.append((names[index], self.number(entry, 8) - start))
                entry += step
        return found

    cdef set symbols(self, bint defined):
        cdef uint64_t table
        cdef list named = self.openmp_symbols(defined)
        if not self.versym:
            return {(text, None) for _, text in named}
        table = self.locate(self.versym)
        return {(text, self.version_names.get(self.number(table + 2 * index, 2) & 0x7fff))
                for index, text in sorted(named)}


cdef int ascending(const void* left, const void* right) noexcept nogil:
    cdef uint64_t a = (<const uint64_t*>left)[0], b = (<const uint64_t*>right)[0]
    return (a > b) - (a < b)


cdef bint names_library(const char* start, const char* end) noexcept nogil:
    """Whether a path ends in `.so`, or in `.so` and version numbers."""
    while end > start and (c"0" <= end[-1] <= c"9" or end[-1] == c"."):
        end -= 1
    return end - start > 3 and strncmp(end - 3, b".so", 3) == 0


def scan_record(bytes record not None):
    """The shared libraries that a distribution's RECORD lists, and its top-level names."""
    cdef const char* line = record
    cdef const char* stop = line + len(record)
    cdef const char* end
    cdef const char* path_end
    cdef const char* top = NULL
    cdef Py_ssize_t top_size = 0
    cdef bint quoted
    cdef list libraries = []
    cdef set tops = set()
    while line < stop:
        end = <const char*>memchr(line, c"\n", stop - line)
        if not end:
            end = stop
        quoted = line[0] == c'"'
        line += quoted
        path_end = <const char*>memchr(line, c'"' if quoted else c",", end - line)
        if not path_end:
            path_end = end
        if not top or path_end - line <= top_size or line[top_size] != c"/" or memcmp(line, top, top_size):
            top = <const char*>memchr(line, c"/", path_end - line)
            top_size = (top if top else path_end) - line
            top = line
            tops.add(PyUnicode_DecodeFSDefaultAndSize(top, top_size))
        if names_library(line, path_end):
            libraries.append(PyUnicode_DecodeFSDefaultAndSize(line, path_end - line))
        line = end + 1
    return libraries, tops
