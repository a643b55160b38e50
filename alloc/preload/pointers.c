/* To the driver a block is part of some pages, in no context. These hooks have it answer, so that
 * its errors stay its own, and then correct what differs. */
#include "pointers.h"

#include "../driver_cuda.h"
#include "../framework/framework.h"
#include "../lookup.h"
#include "hook.h"
#include "mode.h"
#include "pools.h"

#include <string.h>

/* CUDA's own ids count up from zero. */
#define BUFFER_ID_BIT (UINT64_C(1) << 62)

/* A framework's graphs go on using what it has freed, so none of its addresses is dead. */
enum whose pointer_find(uint64_t addr, bool thorough, struct block *block) {
    if (preload_mode == MODE_OFF || preload_mode == MODE_WATCHING) return NOT_OURS;
    if (preload_mode == MODE_SERVING && books_find(addr, block)) return LIVE;
    bool has_framework = kintsu_framework_last_serial() != 0;
    if ((has_framework && !thorough) || !lookup_is_ours(as_pointer(addr))) return NOT_OURS;
    kintsu_range range = {.struct_size = sizeof range};
    if (kintsu_lookup(as_pointer(addr), &range) != KINTSU_OK)
        return has_framework ? NOT_OURS : DEAD;
    *block = (struct block){
        .at = {.addr = (uintptr_t)range.base, .size = range.size, .device = range.device},
        .kind = BLOCK_DIRECT};
    return LIVE;
}

/* An address that CUDA knows nothing of. */
static cuda_u64 stranger(void) {
    static const char byte;
    return (uintptr_t)&byte;
}

HOOK(cuMemGetAddressRange_v2, cuMemGetAddressRange, 3020, LEGACY, cuda_u64 *base, size_t *size,
     cuda_u64 addr) {
    struct block block;
    enum whose whose = pointer_find(addr, true, &block);
    cuda_result result =
        REAL(cuMemGetAddressRange_v2)(base, size, whose == DEAD ? stranger() : addr);
    if (result != CUDA_OK || whose != LIVE) return result;
    if (base) *base = block.at.addr;
    if (size) *size = block.at.size;
    return result;
}

/* ---- Attributes ---- */

static bool needs_search(unsigned attribute) {
    return attribute == CUDA_POINTER_START || attribute == CUDA_POINTER_SIZE ||
           attribute == CUDA_POINTER_IPC_CAPABLE;
}

static void put_word(void *place, uint64_t value) {
    memcpy(place, &value, sizeof value);
}

/* The driver writes 32 bits for a boolean, and callers that pass a `bool` must survive that too. */
static void put_flag(void *place, bool value) {
    *(unsigned char *)place = value;
}

static void correct(const struct block *block, unsigned attribute, void *value) {
    if (attribute == CUDA_POINTER_START) put_word(value, block->at.addr);
    if (attribute == CUDA_POINTER_SIZE) put_word(value, block->at.size);
    if (attribute == CUDA_POINTER_IPC_CAPABLE)
        put_flag(value, block->kind == BLOCK_PLAIN || block->kind == BLOCK_DIRECT);
    if (block->kind == BLOCK_DIRECT) return;
    bool is_ordered = block->kind == BLOCK_ORDERED;
    if (attribute == CUDA_POINTER_CONTEXT && !is_ordered)
        put_word(value, (uintptr_t)block->context.handle);
    if (attribute == CUDA_POINTER_POOL && is_ordered)
        put_word(value, (uintptr_t)pools_default(block->at.device));
    if (attribute == CUDA_POINTER_SYNC_COPIES) put_flag(value, !block->relaxed_copies);
    if (attribute == CUDA_POINTER_BUFFER_ID) put_word(value, BUFFER_ID_BIT | block->serial);
    if (attribute == CUDA_POINTER_EXPORT_TYPES) put_flag(value, false);
}

HOOK(cuPointerGetAttribute, cuPointerGetAttribute, 4000, LEGACY, void *value, unsigned attribute,
     cuda_u64 addr) {
    struct block block;
    enum whose whose = pointer_find(addr, needs_search(attribute), &block);
    cuda_result result =
        REAL(cuPointerGetAttribute)(value, attribute, whose == DEAD ? stranger() : addr);
    if (result == CUDA_OK && whose == LIVE) correct(&block, attribute, value);
    return result;
}

HOOK(cuPointerGetAttributes, cuPointerGetAttributes, 7000, LEGACY, unsigned count,
     const unsigned *attributes, void *const *values, cuda_u64 addr) {
    bool thorough = false;
    for (unsigned i = 0; attributes && i < count; i++)
        thorough |= needs_search(attributes[i]);
    struct block block;
    enum whose whose = pointer_find(addr, thorough, &block);
    cuda_result result =
        REAL(cuPointerGetAttributes)(count, attributes, values, whose == DEAD ? stranger() : addr);
    for (unsigned i = 0; result == CUDA_OK && attributes && i < count; i++) {
        if (whose == LIVE) correct(&block, attributes[i], values[i]);
        if (whose == DEAD && attributes[i] == CUDA_POINTER_ON_HOST) put_word(values[i], addr);
    }
    return result;
}

/* Libraries for RDMA set this on each buffer. Our pages always have it, and CUDA refuses to set it
 * on them. */
HOOK(cuPointerSetAttribute, cuPointerSetAttribute, 6000, LEGACY, const void *value,
     unsigned attribute, cuda_u64 addr) {
    if (preload_mode == MODE_SERVING && value && attribute == CUDA_POINTER_SYNC_COPIES &&
        books_relax_copies(addr, !*(const unsigned char *)value))
        return CUDA_OK;
    return REAL(cuPointerSetAttribute)(value, attribute, addr);
}

/* Libraries ask this to tell mapped memory from cuMemAlloc's, and would take one page for all. */
HOOK(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, LEGACY, cuda_u64 *handle,
     void *ptr) {
    struct block block;
    if (preload_mode == MODE_SERVING && books_find((uintptr_t)ptr, &block))
        return CUDA_INVALID_VALUE;
    return REAL(cuMemRetainAllocationHandle)(handle, ptr);
}
