#include "imports.h"
#include "pages.h"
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
    return find_object(function, &owner) && listed(value_in(environ, LD_PRELOAD), owner.path, strlen(owner.path));
}

/* NULL for a variable, and for a function that libc chooses by the processor, such as strlen. */
static void *plain_function(const Object *libc, const Object *own, const Reference *reference)
{
    bool is_function = ELF32_ST_TYPE(symbol_at(own, reference->index).entry->st_info) == STT_FUNC;
    const ElfW(Sym) *entry = is_function ? find_entry_of(libc, reference->name, NULL) : NULL;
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
        if (reference.is_own || contains(&libc, *reference.slot) || may_be_replaced(reference.name))
            continue;
        void *function = plain_function(&libc, &own, &reference);
        if (function && !is_in_preload(*reference.slot) && unprotect_slots(&own, &pages)) {
            *reference.slot = function;
            protect_again(&pages);
        }
    }
}
#else
void bind_imports_to_libc(void)
{
}
#endif
