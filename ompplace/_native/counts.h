/* Thread counts are the program's. These are the few ways in which the launch's own reach a library. */
#pragma once
#include "common.h"

int default_count(void); /* 0 if the mask or a variable says how many */
/* What getenv answers in place of `value`. */
const char *count_for_library(const char *name, const char *value, const void *caller);
void note_assignment(const char *text); /* A variable's name, perhaps with its value, that the program sets. */
void replace_given_counts(int count); /* before main */
