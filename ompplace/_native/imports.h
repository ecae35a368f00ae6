/* Keeps this library's calls away from a program's own functions. ISO C lets a program call one `stat` or `access`,
 * and the loader would bind our calls to it, whatever version they ask for: check_match in glibc's dl-lookup.c. */
#pragma once

void bind_imports_to_libc(void); /* before any of them is made */
