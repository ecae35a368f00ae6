"""Place computation: divide cores among workers along the machine's hierarchy, and pick each team."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.stdlib cimport qsort
from libc.string cimport memset

from ompplace._cpuset cimport Bits, CpuSet, bits_add, freeze, has, next_cpu

cdef enum Level:
    NODE
    BOOK
    PACKAGE
    L3
    LEVELS

cdef struct Core:
    int group[<int>LEVELS]
    int start  # where its CPUs begin in CoreTable.cpus
    int width
    bint slow


cdef void* allocate(size_t count, size_t size) except NULL:
    cdef void* memory = PyMem_Malloc((count + 1) * size)
    if not memory:
        raise MemoryError()
    return memory


cdef int compare_cores(const void* left, const void* right) noexcept nogil:
    cdef const Core* a = <const Core*>left
    cdef const Core* b = <const Core*>right
    cdef int level
    for level in range(<int>LEVELS):
        if a.group[level] != b.group[level]:
            return a.group[level] - b.group[level]
    return a.start - b.start


cdef int compare_ints(const void* left, const void* right) noexcept nogil:
    return (<const int*>left)[0] - (<const int*>right)[0]


cdef void deal(int workers, int groups, const int* sizes, const int* limits, int* counts) noexcept nogil:
    """Give each group a worker, then each further one to the group where shares stay largest."""
    cdef int group, best
    for group in range(groups):
        counts[group] = 1
    for _ in range(workers - groups):
        best = -1
        for group in range(groups):
            if counts[group] < limits[group] and (
                best < 0 or <long long>sizes[group] * (counts[best] + 1)
                > <long long>sizes[best] * (counts[group] + 1)
            ):
                best = group
        counts[best] += 1


def apportion(int workers, sizes, limits):
    """How many workers each group gets: at least one, at most its limit, and else by its size."""
    cdef int groups = len(sizes), group
    if len(limits) != groups or min(limits) < 1 or not groups <= workers <= sum(limits):
        raise ValueError(f"{workers} workers do not fit groups that hold {list(limits)}")
    cdef int* table = <int*>allocate(3 * groups, sizeof(int))
    try:
        for group in range(groups):
            table[group], table[groups + group] = sizes[group], limits[group]
        deal(workers, groups, table, table + groups, table + 2 * groups)
        return [table[2 * groups + group] for group in range(groups)]
    finally:
        PyMem_Free(table)


cdef void join_runs(int workers, int groups, const int* sizes, int total, int* shares) noexcept nogil:
    """Join neighbouring groups into one run per worker, each as near an even share as it gets."""
    cdef int worker, left, group = 0
    for worker in range(workers):
        left = workers - worker
        shares[worker] = sizes[group]
        group += 1
        while groups - group >= left and (
            <long long>(2 * shares[worker] + sizes[group]) * left <= 2 * total
        ):
            shares[worker] += sizes[group]
            group += 1
        total -= shares[worker]


@cython.final
cdef class CoreTable:
    """The cores of a pool, cut to it and sorted by node, book, package and L3 group.

    A region is any set of the pool's CPUs. Not for use by two threads at once.
    """

    cdef Core* cores
    cdef int size, span
    cdef int* cpus
    cdef int* core_of  # by CPU; -1 outside the pool
    cdef int* chosen  # the cores of the region last given to `select`, in table order
    cdef char* marked
    cdef CpuSet region

    def __cinit__(self, cores, CpuSet pool not None, nodes, books, packages, l3, CpuSet efficiency not None):
        cdef CpuSet members
        cdef Core* core
        cdef int cpu, index, filled = 0
        self.span = pool.last() + 1
        self.cores = <Core*>allocate(self.span, sizeof(Core))
        self.cpus = <int*>allocate(self.span, sizeof(int))
        self.core_of = <int*>allocate(self.span, sizeof(int))
        self.chosen = <int*>allocate(self.span, sizeof(int))
        self.marked = <char*>allocate(self.span, 1)
        memset(self.core_of, 0xff, self.span * sizeof(int))
        memset(self.marked, 0, self.span)
        for item in cores:
            members = <CpuSet?>item
            core = &self.cores[self.size]
            core.start = filled
            cpu = next_cpu(members, 0)
            while cpu >= 0:
                if has(pool, cpu) and self.core_of[cpu] < 0:
                    self.cpus[filled], self.core_of[cpu] = cpu, self.size
                    filled += 1
                cpu = next_cpu(members, cpu + 1)
            core.width = filled - core.start
            if core.width:
                core.slow = has(efficiency, self.cpus[core.start])
                self.size += 1
        for index, groups in enumerate((nodes, books, packages, l3)):
            self.label(index, groups)
        qsort(self.cores, self.size, sizeof(Core), compare_cores)
        for index in range(self.size):
            for cpu in range(self.cores[index].start, self.cores[index].start + self.cores[index].width):
                self.core_of[self.cpus[cpu]] = index

    def __dealloc__(self):
        PyMem_Free(self.cores)
        PyMem_Free(self.cpus)
        PyMem_Free(self.core_of)
        PyMem_Free(self.chosen)
        PyMem_Free(self.marked)

    cdef int label(self, int level, groups) except -1:
        """Note each core's group at one level. Cores in none form a last group of their own."""
        cdef CpuSet members
        cdef int index, cpu, unlisted = len(groups)
        for index in range(self.size):
            self.cores[index].group[level] = unlisted
        for index, item in enumerate(groups):
            members = <CpuSet?>item
            cpu = next_cpu(members, 0)
            while 0 <= cpu < self.span:
                if self.core_of[cpu] >= 0:
                    self.cores[self.core_of[cpu]].group[level] = index
                cpu = next_cpu(members, cpu + 1)
        return 0

    cdef int select(self, CpuSet region) noexcept:
        """Fill `chosen` with the cores that the region touches, and return their number."""
        cdef int count = 0, index, cpu = next_cpu(region, 0)
        cdef bint in_order = True
        self.region = region
        while 0 <= cpu < self.span:
            index = self.core_of[cpu]
            if index >= 0 and not self.marked[index]:
                self.marked[index] = True
                in_order &= not count or self.chosen[count - 1] < index
                self.chosen[count] = index
                count += 1
            cpu = next_cpu(region, cpu + 1)
        for index in range(count):
            self.marked[self.chosen[index]] = False
        if not in_order:
            qsort(self.chosen, count, sizeof(int), compare_ints)
        return count

    cdef int sibling(self, int core, int position) noexcept:
        """A core's CPU at `position` among those in the region, lowest first, or -1."""
        cdef int index
        for index in range(self.cores[core].start, self.cores[core].start + self.cores[core].width):
            if has(self.region, self.cpus[index]):
                if not position:
                    return self.cpus[index]
                position -= 1
        return -1

    cdef int width(self, int core) noexcept:
        cdef int index, count = 0
        for index in range(self.cores[core].start, self.cores[core].start + self.cores[core].width):
            count += has(self.region, self.cpus[index])
        return count

    cdef CpuSet gather(self, const int* cores, int count, bint cut=True):
        cdef Bits bits
        cdef int index, slot
        cdef const Core* core
        bits.used = 0
        for index in range(count):
            core = &self.cores[cores[index]]
            for slot in range(core.start, core.start + core.width):
                if not cut or has(self.region, self.cpus[slot]):
                    bits_add(&bits, self.cpus[slot])
        return freeze(&bits)

    def count(self, CpuSet region not None):
        """How many cores the region touches."""
        return self.select(region)

    def whole(self, CpuSet region not None):
        """Every pool CPU of the cores that the region touches."""
        return self.gather(self.chosen, self.select(region), False)

    def take(self, CpuSet region not None, int count, bint from_end=False):
        """The region's first or last `count` cores."""
        cdef int total = self.select(region)
        count = max(0, min(count, total))
        return self.gather(self.chosen + (total - count if from_end else 0), count)

    def nodes_of(self, CpuSet region not None):
        """The positions in `nodes` that the region touches; `len(nodes)` stands for no node."""
        cdef int index, node, previous = -1
        cdef tuple nodes = ()
        for index in range(self.select(region)):
            node = self.cores[self.chosen[index]].group[<int>NODE]
            if node != previous:
                nodes += (node,)
                previous = node
        return nodes

    def by_node(self, int count):
        """The pool's CPUs in each of the first `count` nodes."""
        cdef list parts = []
        cdef int node, size, index = 0
        for node in range(count):
            size = 0
            while index < self.size and self.cores[index].group[<int>NODE] == node:
                self.chosen[size] = index
                size += 1
                index += 1
            parts.append(self.gather(self.chosen, size, False))
        return parts

    def bundle(self, domains, int workers):
        """Join neighbouring domains into one share per worker."""
        cdef int count = len(domains), index, total = 0, taken = 0
        if not 1 <= workers <= count:
            raise ValueError(f"cannot join {count} domains into {workers} shares")
        cdef int* sizes = <int*>allocate(2 * count, sizeof(int))
        cdef int* parts = sizes + count
        cdef list shares = []
        try:
            for index in range(count):
                sizes[index] = self.count(domains[index])
                total += sizes[index]
            join_runs(workers, count, sizes, total, parts)
            for index in range(workers):
                members = []
                while parts[index] > 0:
                    members.append(domains[taken])
                    parts[index] -= sizes[taken]
                    taken += 1
                shares.append(CpuSet().union(*members))
            return shares
        finally:
            PyMem_Free(sizes)

    def team(self, CpuSet share not None, int smt, int threads):
        """Up to `threads` CPUs of a share, at most `smt` a core.

        Every core gets a thread before any gets a second, and performance cores come first.
        """
        cdef Bits bits
        cdef int count = self.select(share), position, slow, index, cpu, before
        bits.used = 0
        for position in range(smt):
            before = threads
            for slow in range(2):
                for index in range(count):
                    if threads > 0 and self.cores[self.chosen[index]].slow == slow:
                        cpu = self.sibling(self.chosen[index], position)
                        if cpu >= 0:
                            bits_add(&bits, cpu)
                            threads -= 1
            if threads == before:
                break
        return freeze(&bits)

    def divide(self, CpuSet region not None, int workers):
        """One share per worker, which together are the region.

        Nodes and books are never straddled. Packages and L3 groups are not either, unless that would
        make the shares too uneven.
        """
        cdef int count = self.select(region), index, cpus = 0
        for index in range(count):
            cpus += self.width(self.chosen[index])
        if not 1 <= workers <= cpus:
            raise ValueError(f"cannot divide {cpus} CPUs among {workers} workers")
        cdef list shares = []
        self.split(self.chosen, count, workers, NODE, shares)
        return shares

    cdef int split(self, const int* cores, int count, int workers, int level, list shares) except -1:
        cdef int index, size
        if workers > count:
            return self.split_siblings(cores, count, workers, shares)
        if workers > 1 and level < LEVELS:
            if not self.split_groups(cores, count, workers, level, shares):
                self.split(cores, count, workers, level + 1, shares)
            return 0
        for index in range(workers):
            size = count // workers + (index < count % workers)
            shares.append(self.gather(cores, size))
            cores += size
        return 0

    cdef int measure_groups(self, const int* cores, int count, int level, int* sizes) noexcept:
        """Fill `sizes` with the length of each run of cores that agree down to `level`."""
        cdef int index, above, groups = 1
        sizes[0] = 1
        for index in range(1, count):
            for above in range(level + 1):
                if self.cores[cores[index]].group[above] != self.cores[cores[index - 1]].group[above]:
                    sizes[groups] = 0
                    groups += 1
                    break
            sizes[groups - 1] += 1
        return groups

    cdef bint split_groups(self, const int* cores, int count, int workers, int level, list shares) except -1:
        """Split along one level's groups. Returns False if there is just one or they fit too badly."""
        cdef int* sizes = <int*>allocate(2 * count, sizeof(int))
        cdef int* parts = sizes + count
        cdef int index, smallest = count, largest = 0
        cdef int groups = self.measure_groups(cores, count, level, sizes)
        try:
            if groups == 1:
                return False
            if workers <= groups:
                join_runs(workers, groups, sizes, count, parts)
                for index in range(workers):
                    smallest, largest = min(smallest, parts[index]), max(largest, parts[index])
                # A cache to itself is worth less than half of a worker's cores.
                if level >= PACKAGE and largest >= 2 * smallest:
                    return False
                for index in range(workers):
                    shares.append(self.gather(cores, parts[index]))
                    cores += parts[index]
                return True
            deal(workers, groups, sizes, sizes, parts)
            for index in range(groups):
                smallest = min(smallest, sizes[index] // parts[index])
                largest = max(largest, (sizes[index] + parts[index] - 1) // parts[index])
            # Caches are shared either way here, so lining up with them is worth less.
            if level >= PACKAGE and largest > smallest + 1 and 2 * largest >= 3 * smallest:
                return False
            for index in range(groups):
                self.split(cores, sizes[index], parts[index], level + 1, shares)
                cores += sizes[index]
            return True
        finally:
            PyMem_Free(sizes)

    cdef int split_siblings(self, const int* cores, int count, int workers, list shares) except -1:
        """More workers than cores: hand out siblings, sharing each core among as few as possible."""
        cdef int* widths = <int*>allocate(2 * count, sizeof(int))
        cdef int* parts = widths + count
        cdef int index, part, position
        cdef Bits bits
        try:
            for index in range(count):
                widths[index], parts[index] = self.width(cores[index]), 0
            while workers:
                for index in range(count):
                    if workers and parts[index] < widths[index]:
                        parts[index] += 1
                        workers -= 1
            for index in range(count):
                for part in range(parts[index]):
                    bits.used = 0
                    for position in range(<long long>part * widths[index] // parts[index],
                                          <long long>(part + 1) * widths[index] // parts[index]):
                        bits_add(&bits, self.sibling(cores[index], position))
                    shares.append(freeze(&bits))
            return 0
        finally:
            PyMem_Free(widths)
