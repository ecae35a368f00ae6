/* Gives huge pages to very large blocks of a size that the job fills and frees again and again. */
#pragma once
#include "common.h"

/* For blocks that glibc has mapped one by one. The size is that in the block's header. */
void note_new_mapping(void *block, size_t size);
void note_end_of_mapping(void *block, size_t size);
void forget_sizes_in_fork(void);
