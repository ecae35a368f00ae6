/* What this library has to know of CPython. It links nothing, and uses only the stable ABI. */
#include "worker.h"

#include <sys/auxv.h>

static struct {
    int (*Py_IsInitialized)(void), (*Py_AddPendingCall)(int (*)(void *), void *);
    void *(*PyImport_GetModuleDict)(void), *(*PyBytes_FromString)(const char *);
    void *(*PyDict_GetItemString)(void *, const char *), *(*PyObject_GetAttrString)(void *, const char *);
    int (*PyDict_SetItem)(void *, void *, void *), (*PyDict_DelItem)(void *, void *);
    void (*Py_DecRef)(void *), (*PyErr_Clear)(void);
    const unsigned long *Py_Version; /* from 3.11 */
} python;
static bool is_reachable, is_behind;

/* The interpreter itself hands its command line to Py_BytesMain. gdb and perf only link the library. */
bool is_python(void)
{
    Object program;
    Reference reference;
    void *python_main = dlsym(RTLD_DEFAULT, "Py_BytesMain");
    if (!python_main || !find_object((void *)getauxval(AT_ENTRY), &program))
        return false;
    for (References walk = references_of(&program, true); next_reference(&walk, &reference);)
        if (same(reference.name, "Py_BytesMain") || same(reference.name, "Py_Main"))
            return true;
    return contains(&program, python_main);
}

#define FIND(name) (python.name = dlsym(RTLD_DEFAULT, #name))

void find_python(void)
{
    is_reachable = FIND(Py_IsInitialized) && FIND(Py_AddPendingCall) && FIND(PyImport_GetModuleDict)
                   && FIND(PyBytes_FromString) && FIND(PyDict_GetItemString) && FIND(PyObject_GetAttrString)
                   && FIND(PyDict_SetItem) && FIND(PyDict_DelItem) && FIND(Py_DecRef) && FIND(PyErr_Clear);
    FIND(Py_Version);
}

static void copy_variable(void *variables, const char *name)
{
    const char *text = getenv(name);
    void *key = python.PyBytes_FromString(name), *value = text ? python.PyBytes_FromString(text) : NULL;
    if (key)
        value ? python.PyDict_SetItem(variables, key, value) : python.PyDict_DelItem(variables, key);
    python.PyErr_Clear();
    python.Py_DecRef(key);
    python.Py_DecRef(value);
}

/* os.environ shows posix.environ, which is a copy that was made as Python started. */
static int catch_up(void *unused)
{
    (void)unused;
    pthread_mutex_lock(&places_lock);
    publish_placement();
    pthread_mutex_unlock(&places_lock);
    follow_memory_policy();
    start_watcher();
    void *posix = python.PyDict_GetItemString(python.PyImport_GetModuleDict(), "posix");
    void *variables = posix ? python.PyObject_GetAttrString(posix, "environ") : NULL;
    if (variables) {
        copy_variable(variables, CPUS);
        copy_variable(variables, CHILD);
    }
    python.PyErr_Clear();
    python.Py_DecRef(variables);
    return 0;
}

static bool is_running(void)
{
    return is_reachable && python.Py_IsInitialized();
}

/* Has Python's main thread catch up with this process's placement, between two bytecodes. */
bool tell_python(void)
{
    return is_running() && !python.Py_AddPendingCall(catch_up, NULL);
}

/* A Python that is still starting may have copied its variables already, and takes no calls yet. */
void tell_python_when_ready(void)
{
    is_behind = is_reachable && !tell_python();
}

bool is_python_behind(void)
{
    return is_behind;
}

/* From 3.12 os.fork counts the process's threads afterwards, and warns if there are two. */
bool python_warns_of_threads(void)
{
    return is_running() && python.Py_Version && *python.Py_Version >= 0x030c0000;
}
