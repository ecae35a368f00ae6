/* Whether what the variables say still holds for this process. */
#pragma once
#include "common.h"

bool is_on_described_host(void); /* so that the lists of CPUs and cores are right */
bool has_described_limits(void); /* so that the default count and the spare memory are right */
bool is_switched_off(void);
