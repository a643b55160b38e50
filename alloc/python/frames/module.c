/* kintsu._frames. Addresses cross as integers, since the rest of the package uses ctypes. */
#include "module_paths.h" /* Python's headers come first. */

#include "referrers.h"
#include "sites.h"
#include "variables.h"

static PyObject *add_rule(PyObject *module, PyObject *arguments) {
    (void)module;
    const char *text;
    int rank;
    if (!PyArg_ParseTuple(arguments, "yi", &text, &rank)) return NULL;
    if (!sites_add_rule(text, (enum rank)rank)) return PyErr_NoMemory();
    Py_RETURN_NONE;
}

static PyObject *source(PyObject *module, PyObject *unused) {
    (void)module;
    (void)unused;
    return PyLong_FromVoidPtr((void *)&python_sites);
}

static PyObject *lines(PyObject *module, PyObject *address) {
    (void)module;
    const struct stack *stack = PyLong_AsVoidPtr(address);
    if (PyErr_Occurred()) return NULL;
    PyObject *all = PyTuple_New(stack ? stack->depth : 0);
    for (int i = 0; all && stack && i < stack->depth; i++) {
        const struct line *line = stack->lines[i];
        PyObject *one = Py_BuildValue("sis", line->file, line->number, line->function);
        if (!one || PyTuple_SetItem(all, i, one)) Py_CLEAR(all);
    }
    return all;
}

static PyMethodDef methods[] = {
    {"add_rule", add_rule, METH_VARARGS, NULL},
    {"source", source, METH_NOARGS, NULL},
    {"lines", lines, METH_O, NULL},
    {"set_module_call", set_module_call, METH_O, NULL},
    {"set_module_path", set_module_path, METH_VARARGS, NULL},
    {"referrers", find_referrers, METH_VARARGS, NULL},
    {"variable", read_variable, METH_VARARGS, NULL},
    {"attributes", read_attributes, METH_O, NULL},
    {0},
};

static PyModuleDef_Slot slots[] = {
#ifdef Py_mod_gil
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_frames",
                                        .m_methods = methods, .m_slots = slots};

PyMODINIT_FUNC PyInit__frames(void) {
    return PyModuleDef_Init(&definition);
}
