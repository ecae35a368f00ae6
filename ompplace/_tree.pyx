"""Where a machine's files come from. Paths are relative to its root, as in `proc/self/status`."""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.errno cimport EINTR, ENOENT, ENOTDIR, errno
from libc.string cimport memcpy, strncmp

import os


cdef extern from "_platform.h" nogil:
    int OP_CWD
    int op_open(int folder, const char* path)
    Py_ssize_t op_read(int file, void* buffer, size_t size)
    void op_close(int file)

cdef enum:
    # The mount table of a busy container host runs to megabytes.
    MAX_PROC_FILE = 32 << 20

MAX_FILE_SIZE = MAX_FILE


cdef class Tree:
    """A source of files. A Python subclass supplies `read`, `names` and `link`.

    It reads through one buffer, so each thread needs a tree of its own.
    """

    def __dealloc__(self):
        PyMem_Free(self.buffer)

    cdef int reserve(self, Py_ssize_t size) except -1:
        cdef char* grown
        if size > self.capacity:
            grown = <char*>PyMem_Realloc(self.buffer, size)
            if not grown:
                raise MemoryError()
            self.buffer, self.capacity = grown, size
        return 0

    cdef Py_ssize_t load(self, const char* path) except -3:
        """Put a one-line file and a closing NUL in `buffer`. Returns its size, MISSING or UNREADABLE."""
        cdef bytes data
        try:
            data = self.read(os.fsdecode(path))
        except OSError:
            return UNREADABLE
        if data is None:
            return MISSING
        if len(data) > MAX_FILE:
            return UNREADABLE
        self.reserve(len(data) + 1)
        memcpy(self.buffer, <const char*>data, len(data) + 1)
        return len(data)

    def read(self, path):
        """A file's bytes, or None if it is absent. Raises OSError if it is unreadable or oversized."""
        raise NotImplementedError

    def names(self, path):
        """The names in a folder, or None if there is none to list."""
        raise NotImplementedError

    def link(self, path):
        """A symbolic link's target, or None."""
        raise NotImplementedError

    def text(self, path):
        """A file's stripped text, empty if it cannot be had. Old kernels pad with NUL bytes."""
        try:
            return os.fsdecode((self.read(path) or b"").partition(b"\0")[0]).strip()
        except OSError:
            return ""


cdef class Folder(Tree):
    """The files under a root folder, `/` for this machine."""

    cdef readonly str root
    cdef int root_folder, cpu_folder

    def __cinit__(self):
        self.root_folder = self.cpu_folder = -1

    def __init__(self, str root):
        cdef bytes encoded = os.fsencode(root)
        self.root = root
        self.root_folder = op_open(OP_CWD, encoded)
        # Nearly every read is below this folder, and each path component costs a lookup.
        self.cpu_folder = op_open(self.root_folder, b"sys/devices/system/cpu/")

    def __dealloc__(self):
        if self.root_folder >= 0:
            op_close(self.root_folder)
        if self.cpu_folder >= 0:
            op_close(self.cpu_folder)

    cdef Py_ssize_t fetch(self, const char* path, bint one_line, Py_ssize_t limit) except -3:
        cdef Py_ssize_t size = 0, got
        cdef int file
        if self.cpu_folder >= 0 and strncmp(path, b"sys/devices/system/cpu/", 23) == 0:
            file = op_open(self.cpu_folder, path + 23)
        else:
            file = op_open(self.root_folder, path)
        if file < 0:
            return MISSING if errno == ENOENT or errno == ENOTDIR else UNREADABLE
        try:
            while size <= limit:
                if size + 4096 > self.capacity:
                    self.reserve(2 * size + 8192)
                got = op_read(file, self.buffer + size, self.capacity - size - 1)
                if got < 0:
                    if errno == EINTR:
                        continue
                    break
                size += got
                # A finished line saves the second read that would only find the end.
                if not got or one_line and self.buffer[size - 1] == c"\n" and size <= limit:
                    self.buffer[size] = 0
                    return size
            return UNREADABLE
        finally:
            op_close(file)

    cdef Py_ssize_t load(self, const char* path) except -3:
        return self.fetch(path, True, MAX_FILE)

    def read(self, path):
        cdef bytes encoded = os.fsencode(path)
        cdef Py_ssize_t size = self.fetch(
            encoded, False, MAX_PROC_FILE if encoded.startswith(b"proc/") else MAX_FILE
        )
        if size == UNREADABLE:
            raise OSError(f"{path} is unreadable or oversized")
        return None if size == MISSING else self.buffer[:size]

    def names(self, path):
        try:
            return os.listdir(os.path.join(self.root, path))
        except OSError:
            return None

    def link(self, path):
        try:
            return os.readlink(os.path.join(self.root, path))
        except OSError:
            return None
