/* This thread's Python frames, read without the GIL.
 *
 * PyTorch drops the GIL before it allocates, and taking it back for each block would be slow and
 * could deadlock. Only its own thread changes a chain of frames, and each frame keeps its code
 * object alive, whose names and line table are immutable. So reading is safe as long as it touches
 * no reference count, which rules out the public API. */
#ifndef KINTSU_FRAMES_WALK_H
#define KINTSU_FRAMES_WALK_H

#define Py_BUILD_CORE_MODULE
#include <Python.h>
#include <stdbool.h>

#if PY_VERSION_HEX >= 0x030e0000
#include <internal/pycore_interpframe.h>
#elif PY_VERSION_HEX >= 0x030b0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif

struct call {
    PyCodeObject *code;
    int offset; /* Of the instruction, in code units. */
};

#if PY_VERSION_HEX < 0x030b0000
typedef PyFrameObject python_frame;
#define INNERMOST(thread) ((thread)->frame)
#define CALLER_OF(frame) ((frame)->f_back)
#define CODE_OF(frame) ((frame)->f_code)
#define OFFSET_OF(frame) ((frame)->f_lasti)
#define PLACE_OF(frame) ((uintptr_t)(frame)->f_code + (uintptr_t)(frame)->f_lasti * 2)
#define HAS_BEGUN(frame) true
#else
typedef _PyInterpreterFrame python_frame;
#define CALLER_OF(frame) ((frame)->previous)
#define OFFSET_OF(frame) _PyInterpreterFrame_LASTI(frame)
#define HAS_BEGUN(frame) !_PyFrame_IsIncomplete(frame)
#if PY_VERSION_HEX < 0x030d0000
#define INNERMOST(thread) ((thread)->cframe->current_frame)
#define CODE_OF(frame) ((frame)->f_code)
#define PLACE_OF(frame) ((uintptr_t)(frame)->prev_instr)
#else
#define INNERMOST(thread) ((thread)->current_frame)
#define CODE_OF(frame) _PyFrame_GetCode(frame)
#define PLACE_OF(frame) ((uintptr_t)(frame)->instr_ptr)
#endif
#endif

/* A call from C leaves a frame of its own, which may have no code object. */
#if PY_VERSION_HEX >= 0x030e0000
#define HAS_CODE(frame) ((frame)->owner < FRAME_OWNED_BY_INTERPRETER)
#elif PY_VERSION_HEX >= 0x030c0000
#define HAS_CODE(frame) ((frame)->owner != FRAME_OWNED_BY_CSTACK)
#else
#define HAS_CODE(frame) true
#endif

#if PY_VERSION_HEX >= 0x030e0000
#define FIRST_ARGUMENT_OF(frame) PyStackRef_AsPyObjectBorrow((frame)->localsplus[0])
#elif PY_VERSION_HEX >= 0x030b0000
#define FIRST_ARGUMENT_OF(frame) ((frame)->localsplus[0])
#else
#define FIRST_ARGUMENT_OF(frame) ((frame)->f_localsplus[0])
#endif

/* NULL if the thread has none. */
static inline python_frame *innermost_frame(void) {
    PyThreadState *thread = PyGILState_GetThisThreadState();
    return thread ? INNERMOST(thread) : NULL;
}

/* Innermost first. Gives how many there are among the first `most` frames with code. */
static inline int walk_frames(python_frame *frame, struct call *calls, int most) {
    int count = 0;
    for (; frame && most; frame = CALLER_OF(frame)) {
        most -= HAS_CODE(frame);
        if (HAS_BEGUN(frame)) calls[count++] = (struct call){CODE_OF(frame), OFFSET_OF(frame)};
    }
    return count;
}

static inline int call_line(struct call call) {
    return PyCode_Addr2Line(call.code, call.offset * 2);
}

/* Tells a code object from an earlier one at the same address. */
static inline uint64_t code_stamp(const PyCodeObject *code) {
#if PY_VERSION_HEX >= 0x030c0000
    return code->co_version;
#else
    return (uintptr_t)code->co_filename + (uintptr_t)code->co_linetable * 31 +
           (uint64_t)code->co_firstlineno;
#endif
}

/* Stands for all that walk_frames would give. Every request pays for this, and a step along the
 * chain takes as long as one load, so the work on each frame is kept within that time. */
static inline uint64_t hash_frames(python_frame *frame, int most) {
    uint64_t hash = 3;
    for (; frame && most; frame = CALLER_OF(frame)) {
        if (!HAS_CODE(frame)) continue;
        most--;
        uint64_t place = PLACE_OF(frame) + (code_stamp(CODE_OF(frame)) << 32);
        hash = ((hash << 29 | hash >> 35) ^ place) * UINT64_C(0x9e3779b97f4a7c15);
    }
    return hash ^ hash >> 32;
}

#endif
