cdef enum:
    MISSING = -1
    UNREADABLE = -2
    MAX_FILE = 1 << 20

cdef class Tree:
    cdef char* buffer
    cdef Py_ssize_t capacity

    cdef int reserve(self, Py_ssize_t size) except -1
    cdef Py_ssize_t load(self, const char* path) except -3
