/* What this library has to know of CPython. It links nothing, and uses only the stable ABI. */
#pragma once
#include "common.h"

bool is_python(void);
bool is_pythons_service(void);
bool is_joblibs_worker(StringList argv);
void tell_python_of_placement(void);
