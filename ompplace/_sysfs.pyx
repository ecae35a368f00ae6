"""The sysfs reader. It reads each group's file once, from the group's lowest CPU."""

cimport cython
from libc.string cimport memcpy, strlen, strstr

from ompplace._cpuset cimport MAX_CPUS, Bits, CpuSet, bits_has, bits_reach, freeze, has, next_cpu
from ompplace._mask cimport scan_hex, scan_kernel_list
from ompplace._tree cimport MISSING, Tree

import os

cdef enum Found:
    ABSENT
    DAMAGED
    UNFINISHED  # it parses, but lacks the newline that the kernel always writes: perhaps cut off
    WHOLE

CPU = "sys/devices/system/cpu"
NODE = "sys/devices/system/node"

# Newest name first. Lists came in 2.6.27; older kernels and gVisor have only the hex forms.
GROUP_FILES = {
    "core": (b"topology/core_cpus_list", b"topology/thread_siblings_list",
             b"topology/core_cpus", b"topology/thread_siblings"),
    "package": (b"topology/package_cpus_list", b"topology/core_siblings_list",
                b"topology/package_cpus", b"topology/core_siblings"),
    "book": (b"topology/book_siblings_list", b"topology/book_siblings"),
}
CACHE_FILES = [
    (b"cache/index%d/level" % index, (b"cache/index%d/shared_cpu_list" % index,
                                      b"cache/index%d/shared_cpu_map" % index))
    for index in range(10)
]


cdef list numbered(names, str prefix):
    """The sorted N of every name that is `prefix` and N."""
    tails = [name[len(prefix):] for name in names or () if name.startswith(prefix)]
    return sorted({int(tail) for tail in tails
                   if tail.isascii() and tail.isdigit() and len(tail) < 6 and int(tail) < MAX_CPUS})


cdef long long scan_number(const char** text) noexcept nogil:
    """Read a number after any spaces and move past it, or return -1."""
    cdef long long value = 0
    cdef int digits = 0
    while text[0][0] == c" ":
        text[0] += 1
    while c"0" <= text[0][0] <= c"9" and digits < 16:
        value = value * 10 + (text[0][0] - c"0")
        text[0] += 1
        digits += 1
    return value if 0 < digits < 16 else -1


@cython.final
cdef class Reader:
    """Reads masks and numbers from a tree. What it cannot trust goes to `damaged` and `warnings`."""

    cdef Tree tree
    cdef readonly list damaged, warnings
    cdef Bits bits
    cdef char path[128]
    cdef Py_ssize_t favourite  # the file name that worked last: it saves a failed open per core

    def __init__(self, Tree tree not None):
        self.tree = tree
        self.damaged = []
        self.warnings = []

    cdef const char* cpu_path(self, int cpu, bytes name) except NULL:
        cdef int size = 26, digits = 1, rest = cpu
        if len(name) > 90:
            raise ValueError(f"{name!r} is too long for a sysfs file")
        memcpy(self.path, b"sys/devices/system/cpu/cpu", size)
        while rest >= 10:
            rest //= 10
            digits += 1
        size += digits
        for rest in range(digits):
            self.path[size - 1 - rest] = c"0" + cpu % 10
            cpu //= 10
        self.path[size] = c"/"
        memcpy(self.path + size + 1, <const char*>name, len(name) + 1)
        return self.path

    cdef int note_damage(self, const char* path) except -1:
        self.damaged.append(os.fsdecode(path))
        return 0

    cdef Found load_mask(self, const char* path, bint hex) except *:
        """Read a mask file into `bits`."""
        cdef Py_ssize_t fault[2]
        cdef Py_ssize_t size = self.tree.load(path)
        cdef bint finished
        if size == MISSING:
            return ABSENT
        if size >= 0:
            size = strlen(self.tree.buffer)
            finished = size and self.tree.buffer[size - 1] == c"\n"
            while size and self.tree.buffer[size - 1] in b" \r\n":
                size -= 1
            if (scan_hex(self.tree.buffer, size, &self.bits, fault) == 0 if hex
                    else scan_kernel_list(self.tree.buffer, size, &self.bits)):
                return WHOLE if finished else UNFINISHED
        self.note_damage(path)
        return DAMAGED

    cdef long long load_number(self, const char* path) except -2:
        """A file's number, or -1."""
        cdef Py_ssize_t size = self.tree.load(path)
        cdef const char* text = self.tree.buffer
        cdef long long value = scan_number(&text) if size >= 0 else -1
        if size != MISSING and (value < 0 or text[0] not in b"\r\n\0"):
            self.note_damage(path)
            return -1
        return value

    def mask(self, str list_path, str hex_path=None):
        """The mask in the first of the two files that is whole, or None if neither can be read."""
        doubtful = None
        for path in (list_path, hex_path) if hex_path else (list_path,):
            found = self.load_mask(os.fsencode(path), path is hex_path)
            if found == WHOLE:
                return freeze(&self.bits)
            if found == UNFINISHED and doubtful is None:
                doubtful = freeze(&self.bits)
        return doubtful

    def online(self):
        """The online CPUs; empty if the tree describes none."""
        cdef Found found = self.load_mask(b"sys/devices/system/cpu/online", False)
        listed = freeze(&self.bits) if found >= UNFINISHED else CpuSet()
        if found == WHOLE and listed:
            return listed
        present = CpuSet([cpu for cpu in numbered(self.tree.names(CPU), "cpu")
                          if self.load_number(self.cpu_path(cpu, b"online")) != 0])
        if found >= UNFINISHED and present - listed:
            self.damaged.append(f"{CPU}/online")
            return present
        return listed or present

    cdef bint load_group(self, int cpu, tuple names) except -1:
        """Read the first of a CPU's files that names the CPU itself into `bits`."""
        cdef Py_ssize_t attempt, index
        cdef bytes name
        for attempt in range(len(names)):
            index = (self.favourite + attempt) % len(names)
            name = names[index]
            if self.load_mask(self.cpu_path(cpu, name), name[len(name) - 1] != c"t") >= UNFINISHED:
                if bits_has(&self.bits, cpu):
                    self.favourite = index
                    return True
                self.note_damage(self.path)
        return False

    cdef int add_group(self, list groups, Bits* seen, CpuSet online) except -1:
        """Add `bits`, cut to the online CPUs, as a group."""
        cdef int index
        cdef bint overlaps = False
        self.bits.used = min(self.bits.used, online.used)
        bits_reach(seen, self.bits.used - 1)
        for index in range(self.bits.used):
            self.bits.words[index] &= online.words[index]
            overlaps |= (seen.words[index] & self.bits.words[index]) != 0
            seen.words[index] |= self.bits.words[index]
        group = freeze(&self.bits)
        if overlaps:
            # A cut-off file leaves out a member, whose own file is read later. So the later one wins.
            self.warnings.append(f"/{os.fsdecode(<bytes>self.path)} contradicts another CPU's file")
            groups[:] = [other - group for other in groups if not other <= group]
        groups.append(group)
        return 0

    def groups(self, str kind, CpuSet online not None):
        """The cores, packages or books, and the CPUs that no file speaks for."""
        cdef Bits seen
        cdef list groups = []
        cdef tuple names = GROUP_FILES[kind]
        cdef int cpu = next_cpu(online, 0), misses = 0
        seen.used = self.favourite = 0
        # Files that the first few CPUs all lack are files that this kernel does not have.
        while cpu >= 0 and (groups or misses < (2 if kind == "book" else 64)):
            if not bits_has(&seen, cpu):
                if self.load_group(cpu, names):
                    self.add_group(groups, &seen, online)
                else:
                    misses += 1
            cpu = next_cpu(online, cpu + 1)
        return groups, online - freeze(&seen)

    cdef int find_l3(self, int cpu, int guess) except -2:
        """Which cache index is level 3: it is 2, 3 or 4, by machine. Returns -1 for none."""
        cdef int index
        cdef long long level
        if guess >= 0 and self.load_number(self.cpu_path(cpu, CACHE_FILES[guess][0])) == 3:
            return guess
        for index in range(len(CACHE_FILES)):
            level = self.load_number(self.cpu_path(cpu, CACHE_FILES[index][0]))
            if level == 3:
                return index
            if level < 0 and index >= 3:
                break
        return -1

    def l3_groups(self, CpuSet online not None, tuple packages):
        cdef Bits seen
        cdef list groups = []
        cdef CpuSet package
        cdef int cpu, index, misses, guess = -1
        seen.used = self.favourite = 0
        for package in packages:
            cpu, misses = next_cpu(package, 0), 0
            while cpu >= 0 and (groups or misses < 16):
                if has(online, cpu) and not bits_has(&seen, cpu):
                    index = self.find_l3(cpu, guess)
                    if index >= 0 and self.load_group(cpu, CACHE_FILES[index][1]):
                        self.add_group(groups, &seen, online)
                        guess = index
                    else:
                        misses += 1
                cpu = next_cpu(package, cpu + 1)
        return groups

    def values(self, str name, tuple cores):
        """The number in each core's file `name`, or None unless every core has one."""
        cdef bytes encoded = name.encode()
        cdef CpuSet core
        cdef list values = []
        cdef long long value
        for core in cores:
            value = self.load_number(self.cpu_path(next_cpu(core, 0), encoded))
            if value <= 0:
                return None
            values.append(value)
        return values

    cdef object node_memory(self, bytes path):
        cdef Py_ssize_t size = self.tree.load(path)
        cdef const char* text = strstr(self.tree.buffer, b"MemTotal:") if size >= 0 else NULL
        cdef long long kilobytes = -1
        if text:
            text += 9
            kilobytes = scan_number(&text)
        if kilobytes >= 0 and text[0] == c" ":
            return kilobytes * 1024
        if size != MISSING:
            self.note_damage(path)
        return None

    cdef list node_distances(self, bytes path):
        cdef Py_ssize_t size = self.tree.load(path)
        cdef const char* text = self.tree.buffer
        cdef list row = []
        cdef long long value = scan_number(&text) if size >= 0 else -1
        while value >= 0:
            row.append(value)
            value = scan_number(&text)
        if size != MISSING and (not row or text[0] not in b"\n\0" or min(row) < 10):
            self.note_damage(path)
            return []
        return row

    def nodes(self):
        """Each node's id, CPUs as listed, bytes of memory (None if unknown) and row of distances."""
        nodes = []
        for node in numbered(self.tree.names(NODE), "node"):
            folder = f"{NODE}/node{node}/"
            nodes.append((
                node,
                self.mask(folder + "cpulist", folder + "cpumap") or CpuSet(),
                self.node_memory(f"{folder}meminfo".encode()),
                self.node_distances(f"{folder}distance".encode()),
            ))
        return nodes
