/* Reads environments, and tells the values that the launch gave from the program's own. */
#pragma once
#include "common.h"

enum { NO_NUMBER = -1 };

const char *value_in(StringList environment, const char *name);
int number_in(StringList environment, const char *name);
/* The fields of OMPPLACE_LAUNCH, as NAME=value. They are copied before main, since setproctitle erases them. */
StringList launch_fields(void);
const char *users_value(StringList environment, const char *name); /* what the launch replaced or removed */
bool is_set_by_launch(StringList environment, const char *name);
bool is_set_by_program(StringList environment, const char *name);
bool has_own_places(StringList environment);
bool makes_libgomp_bind(StringList environment);
void replace_entry(const char *entry, const char *replacement); /* in `environ`, by one store */

#define IS_ONE_OF(name, ...) is_one_of(name, (const char *const[]){__VA_ARGS__, NULL})
bool is_one_of(const char *name, const char *const *names);

/* Only before main and in a fresh fork, where no other thread reads. They call no malloc and take no lock. */
void *allocate_permanent(size_t size); /* full of zeros */
char *copy_permanent(const char *text);
const char *absolute_path_in(const char *name); /* "" if it is unset. What the program starts gets it too. */
void set_variable(const char *name, const char *value); /* NULL removes it. */
