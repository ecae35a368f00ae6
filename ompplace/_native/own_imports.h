/* Keeps this library's calls away from a program's own functions of the same names. */
#pragma once

void bind_imports_to_libc(void); /* before any of them is made */
