#include "module_paths.h" /* Python's headers come first. */

#include "base/table.h"
#include "record/format.h"

#include <pthread.h>
#include <stdatomic.h>

#define MOST_PATHS 4096 /* They last for good, and a server may make new names without end. */

static PyCodeObject *_Atomic module_call; /* A strong reference. */

/* Guards the tables. Nothing that holds it waits for the GIL. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static struct table lines_by_key, lines_by_module;

static void lock(void) {
    (void)pthread_mutex_lock(&mutex);
}

static void unlock(void) {
    (void)pthread_mutex_unlock(&mutex);
}

PyObject *set_module_call(PyObject *module, PyObject *code) {
    (void)module;
    if (module_call || !PyCode_Check(code) || !((PyCodeObject *)code)->co_argcount)
        return PyErr_Format(PyExc_ValueError, "this takes a method's code, once");
    /* A forked worker may still make modules, and drop them. */
    if (pthread_atfork(lock, unlock, unlock)) return PyErr_NoMemory();
    module_call = (PyCodeObject *)Py_NewRef(code);
    Py_RETURN_NONE;
}

static struct line *line_of_path(const char *path) {
    size_t bytes = strlen(path) + 1;
    uint64_t key = mix_bytes(path, bytes) | 1;
    struct line *line = table_get(&lines_by_key, key);
    if (line || lines_by_key.count >= MOST_PATHS || table_reserve(&lines_by_key) != KINTSU_OK)
        return line;
    if (!(line = malloc(sizeof *line + bytes))) return NULL;
    *line = (struct line){key, RECORD_MODULE_PATH_FILE, memcpy(line + 1, path, bytes), 0,
                          RANK_PLUMBING};
    (void)table_insert(&lines_by_key, key, line);
    return line;
}

/* Without memory, the module merely has no path. */
PyObject *set_module_path(PyObject *module, PyObject *arguments) {
    (void)module;
    unsigned long long address;
    const char *path;
    if (!PyArg_ParseTuple(arguments, "Ky", &address, &path)) return NULL;
    lock();
    struct table_entry *old = table_find(&lines_by_module, address);
    if (old) table_remove(&lines_by_module, old);
    struct line *line = address && *path ? line_of_path(path) : NULL;
    if (line && table_reserve(&lines_by_module) == KINTSU_OK)
        (void)table_insert(&lines_by_module, address, line);
    unlock();
    Py_RETURN_NONE;
}

bool is_module_call(struct call call) {
    return call.code == module_call;
}

const struct line *module_path_at(python_frame *frame) {
    const PyCodeObject *wanted = module_call;
    while (frame && !(HAS_CODE(frame) && CODE_OF(frame) == wanted))
        frame = CALLER_OF(frame);
    if (!frame) return NULL;
    lock();
    const struct line *line = table_get(&lines_by_module, (uintptr_t)FIRST_ARGUMENT_OF(frame));
    unlock();
    return line;
}
