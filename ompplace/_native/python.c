/* Recognises a CPython process as it starts, since Python counts as a worker before it has loaded any OpenMP code.
 * When a child gets its placement after Python has copied the environment, this also updates os.environ. */
#include "python.h"
#include "elf_objects.h"
#include "state.h"

#include <fcntl.h>
#include <sys/auxv.h>

#define WEAK extern __attribute__((weak, visibility("default")))
WEAK int Py_BytesMain(int, char **), Py_IsInitialized(void), Py_AddPendingCall(int (*)(void *), void *);
WEAK void *PyImport_GetModuleDict(void), *PyBytes_FromString(const char *);
WEAK void *PyDict_GetItemString(void *, const char *), *PyObject_GetAttrString(void *, const char *);
WEAK int PyDict_SetItem(void *, void *, void *), PyDict_DelItem(void *, void *);
WEAK void Py_DecRef(void *), PyErr_Clear(void);

/* The interpreter itself hands its command line to Py_BytesMain. gdb and perf only link the library. */
bool is_python(void)
{
    Object program;
    Reference reference;
    if (!Py_BytesMain || !find_object((void *)getauxval(AT_ENTRY), &program))
        return false;
    if (object_contains(&program, Py_BytesMain))
        return true;
    for (References walk = references_of(&program, true); next_reference(&walk, &reference);)
        if (strings_equal(reference.name, "Py_BytesMain") || strings_equal(reference.name, "Py_Main"))
            return true;
    return false;
}

/* multiprocessing's and loky's resource trackers, and the fork server. */
bool is_pythons_service(void)
{
    static const char *const marks[] = {".resource_tracker import main", ".forkserver import main"};
    char words[512];
    int file = open_file("/proc/self/cmdline", O_RDONLY);
    ssize_t size = read_at(file, words, sizeof words, 0);
    close_file(file);
    for (size_t index = 0; size > 0 && index < ARRAY_SIZE(marks); index++)
        if (memmem(words, size, marks[index], strlen(marks[index])))
            return true;
    return false;
}

bool is_joblibs_worker(StringList argv)
{
    for (; argv && *argv; argv++)
        if (starts_with(*argv, "joblib.externals.loky.backend.popen_loky"))
            return true;
    return false;
}

static void set_dict_item(void *variables, const char *name, const char *text)
{
    void *key = PyBytes_FromString(name), *value = text ? PyBytes_FromString(text) : NULL;
    if (key)
        value ? PyDict_SetItem(variables, key, value) : PyDict_DelItem(variables, key);
    PyErr_Clear();
    Py_DecRef(key);
    Py_DecRef(value);
}

/* os.environ shows posix.environ, which is a copy that was made as Python started. */
static int update_os_environ(void *unused)
{
    const Placement *placement = LOAD(state.placement);
    void *posix = PyDict_GetItemString(PyImport_GetModuleDict(), "posix");
    void *variables = posix ? PyObject_GetAttrString(posix, "environ") : NULL;
    (void)unused;
    if (variables) {
        set_dict_item(variables, CPUS, placement->cpu_list);
        set_dict_item(variables, CHILD, placement->number < 0 ? NULL : to_decimal(placement->number).text);
    }
    PyErr_Clear();
    Py_DecRef(variables);
    return 0;
}

/* Python's main thread makes the call between two bytecodes. */
void tell_python_of_placement(void)
{
    if (Py_IsInitialized && Py_AddPendingCall && Py_IsInitialized())
        Py_AddPendingCall(update_os_environ, NULL);
}
