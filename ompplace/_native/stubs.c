/* Puts a stub in front of each function of a libgomp as that copy starts. libgomp has no tool interface, so this is
 * how we see its parallel regions, and how one copy's calls can be sent to another.
 *
 * The stubs are entered in the copy's own table of symbols. So whoever looks a function up gets its stub: the
 * loader, now or lazily, dlsym, and a profiler that wraps the function. The loader adds st_value to the file's
 * address at each lookup, and keeps no copy of it: do_lookup_x and SYMBOL_ADDRESS in glibc. */
#include "stubs.h"
#include "protection.h"

#define MAX_FUNCTIONS 512 /* GCC 16 has about 370 that get a stub. */
#define STUB_SIZE 16

/* The first prefix that fits decides. */
static const struct {
    const char *prefix;
    Purpose purpose;
} purposes[] = {
    {"GOMP_critical", IGNORES_TEAM},
    {"GOMP_atomic", IGNORES_TEAM},
    {"GOMP_PLUGIN", IGNORES_TEAM},
    {"omp_get_wt", IGNORES_TEAM},
    {"omp_in_parallel", ASKS_FOR_TEAM},
    {"GOMP_target", PREVENTS_SHARING},
    {"GOMP_teams", PREVENTS_SHARING},
    {"GOMP_offload", PREVENTS_SHARING},
    {"GOACC_", PREVENTS_SHARING},
    {"omp_target", PREVENTS_SHARING},
    {"omp_set_default", PREVENTS_SHARING},
    {"omp_set_affinity", PREVENTS_SHARING},
    {"omp_fulfill", PREVENTS_SHARING},
    {"GOMP_parallel_end", ENDS_REGION},
    {"GOMP_parallel", RUNS_REGION},
    {"GOMP_barrier", WAITS_FOR_TEAM},
    {"GOMP_loop_end", WAITS_FOR_TEAM},
    {"omp_set_dynamic", CHANGES_SETTING},
    {"omp_set_nested", CHANGES_SETTING},
    {"omp_set_schedule", CHANGES_SETTING},
    {"omp_set_max_active", CONCERNS_LEVELS},
    {"omp_get_max_active", CONCERNS_LEVELS},
    {"omp_pause", ENDS_THREADS},
    {"GOMP_", FOLLOWS_TEAM},
    {"omp_", FOLLOWS_TEAM},
};

static struct {
    uint64_t name_hash;
    bool is_default;
    unsigned users; /* a bit for each copy whose libraries name it */
    Purpose purpose;
} functions[MAX_FUNCTIONS];
static int function_count;
static Function *originals[MAX_FUNCTIONS][MAX_COPIES];
static unsigned copies_with_stubs;
static bool has_unseen_calls;

/* The stubs read these. Stub number `function * MOST_COPIES + copy` notes that number, and jumps to a target. */
#define FOR_STUBS __attribute__((used, visibility("hidden")))
const Routes no_routes = 0;
FOR_STUBS Function *stub_targets[MAX_FUNCTIONS][MAX_COPIES];
FOR_STUBS PER_THREAD struct {
    const Routes *routes;
    unsigned number;
} stub_call = {&no_routes, 0};

#define TEXT(value) #value
#define STUBS(stub, dispatch)                                                                                 \
    __asm__(".pushsection .text\n .balign 16\n .type stubs, %function\n stubs: .cfi_startproc\n"               \
            ".set .Lnumber, 0\n .rept 8 * " TEXT_OF(MAX_FUNCTIONS) "\n" stub "\n .balign 16\n"                \
            ".set .Lnumber, .Lnumber + 1\n .endr\n .Ldispatch:\n" dispatch "\n"                                \
            ".cfi_endproc\n .size stubs, . - stubs\n .globl stubs\n .hidden stubs\n .popsection");
#define TEXT_OF(macro) TEXT(macro)
_Static_assert(MAX_COPIES == 8 && sizeof(Routes) == 8, "the stubs take a copy from the three low bits");

/* They use only registers that carry no argument. (GOMP_doacross_wait may save more for a changed %al.) */
#if defined(__GLIBC__) && defined(__x86_64__) && defined(__LP64__)
STUBS("endbr64\n movl $.Lnumber, %r11d\n jmp .Ldispatch",
      "movq stub_call@gottpoff(%rip), %rax\n"
      "movl %r11d, %fs:8(%rax)\n"
      "movq %fs:(%rax), %rax\n"
      "movl %r11d, %r10d\n"
      "andl $7, %r10d\n"
      "xorb (%rax, %r10), %r11b\n"
      "leaq stub_targets(%rip), %rax\n"
      "jmp *(%rax, %r11, 8)")
extern const char stubs[] __attribute__((visibility("hidden")));
#elif defined(__GLIBC__) && defined(__AARCH64EL__) && defined(__LP64__)
STUBS("hint 34 /* bti c */\n mov w17, #.Lnumber\n b .Ldispatch",
      "mrs x9, tpidr_el0\n"
      "adrp x10, :gottprel:stub_call\n"
      "ldr x10, [x10, #:gottprel_lo12:stub_call]\n"
      "add x9, x9, x10\n"
      "str w17, [x9, #8]\n"
      "ldr x9, [x9]\n"
      "and w10, w17, #7\n"
      "ldrb w10, [x9, x10]\n"
      "eor w17, w17, w10\n"
      "adrp x9, stub_targets\n"
      "add x9, x9, :lo12:stub_targets\n"
      "ldr x16, [x9, x17, lsl #3]\n"
      "br x16")
extern const char stubs[] __attribute__((visibility("hidden")));
#else
#define HAS_NO_STUBS
static const char *const stubs = NULL;
#endif

Routes route(int from, int to)
{
    return (Routes)(from ^ to) << 8 * from;
}

void follow_routes(const Routes *routes)
{
    stub_call.routes = routes;
}

const Routes *followed_routes(void)
{
    return stub_call.routes;
}

Purpose purpose_of(const char *name)
{
    for (size_t index = 0; index < ARRAY_SIZE(purposes); index++) {
        if (!starts_with(name, purposes[index].prefix))
            continue;
        Purpose purpose = purposes[index].purpose;
        if (purpose == FOLLOWS_TEAM && (strstr(name, "alloc") || strstr(name, "_free")))
            return IGNORES_TEAM; /* Memory goes back to the copy that gave it. */
        return purpose == RUNS_REGION && strstr(name, "_start") ? BEGINS_REGION : purpose;
    }
    return IGNORES_TEAM;
}

/* The same function has the same number in every copy. Gives MOST_FUNCTIONS if there is no room. */
static int number_of(const Definition *symbol, Function *interceptor)
{
    uint64_t hash = hash_string(0, symbol->name);
    int number = 0;
    while (number < function_count
           && (functions[number].name_hash != hash || functions[number].is_default != symbol->is_default))
        number++;
    if (number == function_count && number < MAX_FUNCTIONS) {
        functions[number].name_hash = hash;
        functions[number].is_default = symbol->is_default;
        functions[number].purpose = purpose_of(symbol->name);
        for (int copy = 0; copy < MAX_COPIES; copy++)
            stub_targets[number][copy] = interceptor;
        STORE(function_count, number + 1);
    }
    return number;
}

static bool gets_stub(const Definition *symbol)
{
    bool is_function = ELF32_ST_TYPE(symbol->entry->st_info) == STT_FUNC && symbol->entry->st_shndx != SHN_UNDEF;
    return is_function && purpose_of(symbol->name) != IGNORES_TEAM;
}

/* libgomp calls a few of its own functions by name. Those calls are for this copy, whatever the routes. */
static bool bind_own_calls(const Object *libgomp)
{
    Pages pages;
    Reference reference;
    if (!make_relro_writable(libgomp, &pages))
        return false;
    for (References walk = references_of(libgomp, true); next_reference(&walk, &reference);) {
        Definition symbol = symbol_at(libgomp, reference.index);
        if (gets_stub(&symbol) && is_in_data(libgomp, reference.slot))
            *reference.slot = (void *)(libgomp->bias + symbol.entry->st_value);
    }
    restore_protection(&pages);
    return true;
}

bool install_stubs(const Runtime *libgomp, Function *interceptor)
{
#ifdef HAS_NO_STUBS
    return false;
#endif
    const Object *object = &libgomp->object;
    size_t count = count_symbols(object);
    Pages pages;
    if (libgomp->number >= MAX_COPIES || !libgomp->omp.get_schedule || !bind_own_calls(object)
        || !make_writable(object, symbol_at(object, 0).entry, count * sizeof(ElfW(Sym)), &pages))
        return false;
    for (size_t index = 0; index < count; index++) {
        Definition symbol = symbol_at(object, index);
        int number = gets_stub(&symbol) ? number_of(&symbol, interceptor) : MAX_FUNCTIONS;
        if (number == MAX_FUNCTIONS)
            continue;
        originals[number][libgomp->number] = (Function *)(object->bias + symbol.entry->st_value);
        if (functions[number].purpose == ASKS_FOR_TEAM)
            STORE(stub_targets[number][libgomp->number], originals[number][libgomp->number]);
        const char *stub = stubs + (number * MAX_COPIES + libgomp->number) * STUB_SIZE;
        STORE(symbol.entry->st_value, (uintptr_t)stub - object->bias);
    }
    restore_protection(&pages);
    STORE(copies_with_stubs, copies_with_stubs | 1u << libgomp->number);
    return true;
}

bool has_stubs(const Runtime *runtime)
{
    return LOAD(copies_with_stubs) >> runtime->number & 1;
}

void enable_direct_stubs(const Runtime *libgomp)
{
    for (int number = LOAD(function_count); number--;)
        if (functions[number].purpose < RUNS_REGION && originals[number][libgomp->number])
            STORE(stub_targets[number][libgomp->number], originals[number][libgomp->number]);
}

void note_use_of(const char *name, const Runtime *runtime)
{
    uint64_t hash = hash_string(0, name);
    for (int number = 0; number < function_count; number++)
        if (functions[number].name_hash == hash)
            functions[number].users |= 1u << runtime->number;
}

bool uses_any(const Runtime *libgomp, Purpose purpose)
{
    for (int number = 0; number < function_count; number++)
        if (functions[number].users >> libgomp->number & 1 && functions[number].purpose == purpose)
            return true;
    return false;
}

bool has_functions_used_by(const Runtime *libgomp, const Runtime *other)
{
    for (int number = 0; number < function_count; number++)
        if (functions[number].users >> other->number & 1 && !originals[number][libgomp->number])
            return false;
    return true;
}

void forbid_pool_sharing(void)
{
    has_unseen_calls = true;
}

bool is_pool_sharing_forbidden(void)
{
    return has_unseen_calls || function_count == MAX_FUNCTIONS;
}

static int number_of_stub(const void *address)
{
    size_t number = ((uintptr_t)address - (uintptr_t)stubs) / STUB_SIZE;
    return LOAD(copies_with_stubs) && number < MAX_FUNCTIONS * MAX_COPIES ? (int)number : -1;
}

const Runtime *runtime_of_stub(const void *address)
{
    int number = number_of_stub(address);
    return number < 0 ? NULL : runtime_numbered(number % MAX_COPIES);
}

void *original_behind(const void *address)
{
    int number = number_of_stub(address);
    return number < 0 ? NULL : originals[number / MAX_COPIES][number % MAX_COPIES];
}

Call intercepted_call(void)
{
    int function = stub_call.number / MAX_COPIES, own = stub_call.number % MAX_COPIES;
    int routed = own ^ (uint8_t)(LOAD(*stub_call.routes) >> 8 * own);
    /* No library has named a function that the other copy lacks, but dlsym may have found it. */
    return (Call){function, originals[function][routed] ? routed : own, functions[function].purpose};
}

Function *original_of(int function, int copy)
{
    return originals[function][copy];
}
