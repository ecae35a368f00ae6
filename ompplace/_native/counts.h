/* Thread counts are the program's. These are the few ways in which the launch's own reach a library. */
#pragma once
#include "common.h"

int default_count(void);                                       /* 0 if the mask or a variable says how many */
const char *count_for_library(const char *name, const char *value); /* what getenv answers in place of `value` */
void replace_given_counts(int count);                          /* before main */
