from ompplace._cpuset cimport Bits


cdef bint scan_kernel_list(const char* text, Py_ssize_t size, Bits* bits) noexcept nogil
cdef int scan_hex(const char* text, Py_ssize_t size, Bits* bits, Py_ssize_t* fault) noexcept nogil
