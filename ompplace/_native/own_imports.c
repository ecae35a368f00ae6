/* Binds this library's own calls straight to libc, once, as it starts. ISO C lets a program name a function of its
 * own `stat` or `access`, and the loader would bind our calls to that, whatever version they ask for: check_match
 * in glibc's dl-lookup.c. */
#include "own_imports.h"
#include "protection.h"
#include "variables.h"

#ifdef __GLIBC__
#include <gnu/libc-version.h>

/* Whoever defines one of these replaces it on purpose, as an allocator or a sanitizer does, and must see our calls. */
static bool may_be_replaced(const char *name)
{
    return IS_ONE_OF(name, "malloc", "free") || *name == '_' || starts_with(name, "pthread_")
           || starts_with(name, "dl");
}

static bool is_in_preload(const void *function)
{
    Object owner;
    return find_object(function, &owner) && is_in_list(value_in(environ, LD_PRELOAD), owner.path, strlen(owner.path));
}

/* NULL for a variable, and for a function that libc chooses by the processor, such as strlen. */
static void *plain_function(const Object *libc, const Object *own, const Reference *reference)
{
    bool is_function = ELF32_ST_TYPE(symbol_at(own, reference->index).entry->st_info) == STT_FUNC;
    const ElfW(Sym) *entry = is_function ? find_symbol_entry(libc, reference->name, NULL) : NULL;
    return entry && ELF32_ST_TYPE(entry->st_info) == STT_FUNC ? (void *)(libc->bias + entry->st_value) : NULL;
}

void bind_imports_to_libc(void)
{
    Object own, libc;
    Pages pages;
    Reference reference;
    if (!find_object(bind_imports_to_libc, &own) || !find_object(gnu_get_libc_version(), &libc))
        return;
    for (References walk = references_of(&own, false); next_reference(&walk, &reference);) {
        if (reference.is_own || object_contains(&libc, *reference.slot) || may_be_replaced(reference.name))
            continue;
        void *function = plain_function(&libc, &own, &reference);
        if (function && !is_in_preload(*reference.slot) && make_relro_writable(&own, &pages)) {
            *reference.slot = function;
            restore_protection(&pages);
        }
    }
}
#else
void bind_imports_to_libc(void)
{
}
#endif
