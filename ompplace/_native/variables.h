/* Reads environments, and tells the values that the launch gave from the program's own. */
#pragma once
#include "common.h"

enum { NO_NUMBER = -1 };

const char *value_in(List environment, const char *name);
int number_in(List environment, const char *name);
const char *users_value(List environment, const char *name); /* what the launch replaced or removed */
bool is_as_given(List environment, const char *name);
bool is_programs_own(List environment, const char *name);
bool has_own_places(List environment);
bool makes_libgomp_bind(List environment);
void replace_entry(const char *entry, const char *replacement); /* in `environ`, by one store */

#define IS_ONE_OF(name, ...) is_one_of(name, (const char *const[]){__VA_ARGS__, NULL})
bool is_one_of(const char *name, const char *const *names);

/* Only before main and in a fresh fork, where no other thread reads. They call no malloc and take no lock. */
void *lasting_memory(size_t size); /* full of zeros */
char *lasting_copy(const char *text);
const char *absolute_path_in(const char *name); /* "" if it is unset. What the program starts gets it too. */
void strip_carriage_returns(void); /* which a shell leaves on the values of an env file from Windows */
void set_own_variable(const char *name, const char *value); /* NULL removes it. */
