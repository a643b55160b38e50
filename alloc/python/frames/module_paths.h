/* The path of each nn.Module within its model, such as "layers.*.mlp". The package enters them as
 * modules are put together, so that a thread without the GIL can look one up by its address. */
#ifndef KINTSU_FRAMES_MODULE_PATHS_H
#define KINTSU_FRAMES_MODULE_PATHS_H

#include "walk.h" /* Python's headers come first. */

#include "line.h"

/* See _frames.pyi. */
PyObject *set_module_call(PyObject *module, PyObject *code);
PyObject *set_module_path(PyObject *module, PyObject *arguments);

bool is_module_call(struct call call);

/* Of the innermost module that is being called, as a line that lasts for good. NULL if it has none.
 */
const struct line *module_path_at(python_frame *frame);

#endif
