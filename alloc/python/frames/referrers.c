/* No Python code runs during the walk, so the GIL keeps other threads from changing a reference
 * under it. The package does not call it in a free-threaded Python. */
#include "referrers.h" /* Python's headers come first. */

#include "base/array.h"
#include "base/table.h"
#include "base/timing.h"

enum {
    OBJECTS_BETWEEN_CLOCKS = 4096
};

#define NONE UINT32_MAX

struct object {
    PyObject *self;      /* A strong reference, or NULL once it has been let go. */
    uint32_t first_out;  /* Its references are those up to the next object's first. */
    uint32_t last_in;    /* Of the references to it. */
    uint32_t references; /* To it, from the objects of the walk. */
    bool is_alive, leads;
};

struct reference {
    uint32_t from, to, earlier_in;
};

struct walk {
    ARRAY32(struct object) objects; /* The stops come first. */
    ARRAY32(struct reference) references;
    ARRAY32(uint32_t) stack; /* With room for every object. */
    struct table indexes;
    uint32_t stop_count, next;
    uint64_t deadline_ns;
};

static bool add_object(struct walk *walk, PyObject *self, uint32_t *index) {
    if (table_get_index(&walk->indexes, (uintptr_t)self, index)) return true;
    *index = walk->objects.count;
    if (!table_put_index(&walk->indexes, (uintptr_t)self, *index) ||
        !ARRAY_PUSH(walk->objects, (struct object){.self = self, .last_in = NONE}))
        return false;
    Py_INCREF(self);
    return true;
}

static bool add_objects(struct walk *walk, PyObject *list) {
    uint32_t index;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(list); i++)
        if (!add_object(walk, PyList_GET_ITEM(list, i), &index)) return false;
    return true;
}

static int add_reference(PyObject *self, void *argument) {
    struct walk *walk = argument;
    uint32_t index;
    if (!PyObject_GC_IsTracked(self)) return 0;
    if (!add_object(walk, self, &index)) return -1;
    struct object *to = &walk->objects.items[index];
    if (!ARRAY_PUSH(walk->references, (struct reference){walk->next, index, to->last_in}))
        return -1;
    to->last_in = walk->references.count - 1;
    to->references++;
    return 0;
}

static bool is_whole(const struct walk *walk) {
    return walk->next == walk->objects.count;
}

/* Breadth first, until there is nothing more or no time. */
static bool follow_references(struct walk *walk) {
    for (; !is_whole(walk); walk->next++) {
        if (walk->next % OBJECTS_BETWEEN_CLOCKS == 0 && timing_steady_ns() > walk->deadline_ns)
            break;
        struct object *object = &walk->objects.items[walk->next];
        PyObject *self = object->self;
        object->first_out = walk->references.count;
        traverseproc traverse = PyObject_IS_GC(self) ? Py_TYPE(self)->tp_traverse : NULL;
        if (traverse && traverse(self, add_reference, walk)) return false;
    }
    return true;
}

/* As the collector decides: an object is alive if something outside the walk refers to it, or to
 * one that leads to it. */
static void mark_alive(struct walk *walk) {
    struct object *objects = walk->objects.items;
    for (uint32_t i = 0; i < walk->objects.count; i++) {
        objects[i].is_alive = Py_REFCNT(objects[i].self) - 1 > (Py_ssize_t)objects[i].references;
        if (objects[i].is_alive) walk->stack.items[walk->stack.count++] = i;
    }
    while (walk->stack.count) {
        uint32_t from = walk->stack.items[--walk->stack.count];
        for (uint32_t i = objects[from].first_out;
             i < walk->references.count && walk->references.items[i].from == from; i++) {
            uint32_t to = walk->references.items[i].to;
            if (!objects[to].is_alive) walk->stack.items[walk->stack.count++] = to;
            objects[to].is_alive = true;
        }
    }
}

static void mark_as_leading(struct walk *walk, uint32_t index) {
    struct object *object = &walk->objects.items[index];
    if (index < walk->stop_count || object->leads || !object->self) return;
    object->leads = true;
    walk->stack.items[walk->stack.count++] = index;
}

/* An instance is not taken to hold what its class holds. */
static void mark_referrers(struct walk *walk, PyObject *chosen) {
    const struct object *objects = walk->objects.items;
    uint32_t index;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(chosen); i++)
        if (table_get_index(&walk->indexes, (uintptr_t)PyList_GET_ITEM(chosen, i), &index))
            mark_as_leading(walk, index);
    while (walk->stack.count) {
        const struct object *to = &objects[walk->stack.items[--walk->stack.count]];
        for (uint32_t i = to->last_in; i != NONE; i = walk->references.items[i].earlier_in) {
            uint32_t from = walk->references.items[i].from;
            if (objects[from].self && (PyObject *)Py_TYPE(objects[from].self) != to->self)
                mark_as_leading(walk, from);
        }
    }
}

typedef bool (*object_test)(const struct object *object, void *user);

static bool is_instance(const struct object *object, void *type) {
    return PyObject_TypeCheck(object->self, (PyTypeObject *)type);
}

static bool leads(const struct object *object, void *unused) {
    (void)unused;
    return object->leads;
}

static bool is_garbage(const struct object *object, void *walk) {
    return object->leads && !object->is_alive && is_whole(walk);
}

static PyObject *list_of(const struct walk *walk, object_test test, void *user) {
    PyObject *list = PyList_New(0);
    for (uint32_t i = 0; list && i < walk->objects.count; i++) {
        const struct object *object = &walk->objects.items[i];
        if (object->self && test(object, user) && PyList_Append(list, object->self)) Py_CLEAR(list);
    }
    return list;
}

/* What the stops lead to comes first, since it matters most when time runs out. It also has the
 * objects that gc.freeze has hidden from the list. */
static bool see_all(struct walk *walk, PyObject *stops, PyObject *all) {
    if (!add_objects(walk, stops)) return false;
    walk->stop_count = walk->objects.count;
    return follow_references(walk) && (!is_whole(walk) || add_objects(walk, all)) &&
           follow_references(walk) && ARRAY_MAKE_ROOM(walk->stack, walk->objects.count + 1U);
}

/* A thread that is still building a tuple fails if anyone else refers to it. So before Python code
 * runs, the walk lets go of each tuple that only C code has. */
static void let_go_of_unfinished_tuples(struct walk *walk) {
    for (uint32_t i = 0; i < walk->objects.count; i++) {
        struct object *object = &walk->objects.items[i];
        if (PyTuple_CheckExact(object->self) && !object->references && Py_REFCNT(object->self) == 2)
            Py_CLEAR(object->self);
    }
}

static PyObject *search(struct walk *walk, PyObject *stops, PyObject *list_all, PyObject *type,
                        PyObject *choose) {
    PyObject *all = PyObject_CallNoArgs(list_all);
    if (!all) return NULL;
    bool has_seen = PyList_Check(all) && see_all(walk, stops, all);
    Py_DECREF(all); /* Its references would keep every object alive. */
    if (!has_seen) return PyErr_NoMemory();
    if (is_whole(walk)) mark_alive(walk);
    let_go_of_unfinished_tuples(walk);
    PyObject *chosen = PyObject_CallFunction(choose, "N", list_of(walk, is_instance, type));
    if (!chosen) return NULL;
    bool is_list = PyList_Check(chosen);
    if (is_list) mark_referrers(walk, chosen);
    Py_DECREF(chosen);
    if (!is_list) return PyErr_Format(PyExc_TypeError, "`choose` must give a list");
    PyObject *leading = list_of(walk, leads, NULL);
    if (!leading) return NULL;
    return Py_BuildValue("NNN", leading, list_of(walk, is_garbage, walk),
                         PyBool_FromLong(is_whole(walk)));
}

PyObject *find_referrers(PyObject *module, PyObject *arguments) {
    (void)module;
    PyObject *stops;
    PyObject *list_all;
    PyObject *type;
    PyObject *choose;
    double seconds;
    if (!PyArg_ParseTuple(arguments, "O!OO!Od", &PyList_Type, &stops, &list_all, &PyType_Type,
                          &type, &choose, &seconds))
        return NULL;
    double bounded = seconds > 1e6 ? 1e6 : seconds > 0 ? seconds : 0;
    struct walk walk = {.deadline_ns = timing_steady_ns() + (uint64_t)(bounded * 1e9)};
    PyObject *found = search(&walk, stops, list_all, type, choose);
    for (uint32_t i = 0; i < walk.objects.count; i++)
        Py_XDECREF(walk.objects.items[i].self);
    ARRAY_FREE(walk.objects);
    ARRAY_FREE(walk.references);
    ARRAY_FREE(walk.stack);
    table_destroy(&walk.indexes);
    return found;
}
