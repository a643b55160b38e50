/* To the driver a block is part of some pages, in no context. These hooks have it answer, so that
 * its errors stay its own, and then correct what differs. Libraries combine the answers, so all of
 * them describe one thing: an allocation of cudaMalloc's, as segments.h lays it out. */
#include "pointers.h"

#include "device/relocate.h"
#include "driver/cuda/contexts.h"
#include "hook.h"
#include "mode.h"
#include "pools.h"
#include "process/lookup.h"
#include "share/exports.h"
#include "tracked.h"

#include <string.h>

/* CUDA's own ids count up from zero. */
#define BUFFER_ID_BIT (UINT64_C(1) << 62)

enum whose {
    NOT_OURS,
    LIVE,
    DEAD /* In our heaps, but in no block. CUDA would not know it. */
};

/* What must be known to correct an answer. Some are asked for each argument of each launch. */
enum need {
    NEEDS_NOTHING,
    NEEDS_DEVICE,
    NEEDS_SEGMENT
};

/* Sets `block` for a live one, with its buffer id as the serial. A framework's graphs go on using
 * what it has freed, so none of its addresses is dead. */
static enum whose find(uint64_t addr, enum need need, struct block *block) {
    enum mode mode = mode_now();
    if (mode == MODE_OFF || mode == MODE_WATCHING) return NOT_OURS;
    if (mode == MODE_SERVING && tracked_find(addr, block)) {
        uint64_t woke = need == NEEDS_SEGMENT ? segment_woke(block->at.device, block->at.addr) : 0;
        block->serial = BUFFER_ID_BIT | (woke ? mix_in(block->serial, woke) >> 2 : block->serial);
        return LIVE;
    }
    bool has_framework = framework_is_present;
    int device = has_framework && need == NEEDS_NOTHING ? -1 : lookup_device(as_pointer(addr));
    if (device < 0) return NOT_OURS;
    *block = (struct block){
        .at.device = device, .kind = BLOCK_DIRECT, .context.handle = cuda_live_primary(device)};
    if (has_framework && need == NEEDS_DEVICE) return LIVE;
    struct segment segment;
    if (!segment_find(addr, &segment)) return has_framework ? NOT_OURS : DEAD;
    block->at.addr = segment.addr;
    block->at.size = segment.size;
    block->serial = segment_id(&segment);
    if (segment.kind == SEGMENT_UNSHARABLE) block->kind = BLOCK_IMPORTED;
    return LIVE;
}

static bool is_sharable(const struct block *block) {
    return block->kind == BLOCK_MALLOCED || block->kind == BLOCK_DIRECT;
}

bool pointer_to_share(uint64_t addr, struct segment *segment) {
    struct block block;
    return find(addr, NEEDS_SEGMENT, &block) == LIVE && is_sharable(&block) &&
           segment_find_to_share(addr, segment);
}

/* An address that CUDA knows nothing of. */
static cuda_u64 stranger(void) {
    static const char byte;
    return (uintptr_t)&byte;
}

HOOK(cuMemGetAddressRange_v2, cuMemGetAddressRange, 3020, LEGACY, cuda_u64 *base, size_t *size,
     cuda_u64 addr) {
    struct block block;
    enum whose whose = find(addr, NEEDS_SEGMENT, &block);
    cuda_result result =
        REAL(cuMemGetAddressRange_v2)(base, size, whose == DEAD ? stranger() : addr);
    if (result != CUDA_OK || whose != LIVE) return result;
    if (base) *base = block.at.addr;
    if (size) *size = block.at.size;
    return result;
}

/* ---- Attributes ---- */

static enum need need_of(unsigned attribute) {
    switch (attribute) {
    case CUDA_POINTER_START:
    case CUDA_POINTER_SIZE:
    case CUDA_POINTER_MAPPING_START:
    case CUDA_POINTER_MAPPING_SIZE:
    case CUDA_POINTER_BUFFER_ID:
    case CUDA_POINTER_BLOCK_ID:
    case CUDA_POINTER_IPC_CAPABLE:
        return NEEDS_SEGMENT;
    case CUDA_POINTER_TYPE:
    case CUDA_POINTER_DEVICE:
    case CUDA_POINTER_ON_HOST:
    case CUDA_POINTER_CONTEXT:
    case CUDA_POINTER_EXPORT_TYPES:
        return NEEDS_DEVICE;
    default:
        return NEEDS_NOTHING;
    }
}

static void put_word(void *place, uint64_t value) {
    memcpy(place, &value, sizeof value);
}

/* The driver writes 32 bits for a boolean, and callers that pass a `bool` must survive that too. */
static void put_flag(void *place, bool value) {
    *(unsigned char *)place = value;
}

static void correct(const struct block *block, uint64_t addr, unsigned attribute, void *value) {
    bool is_ordered = block->kind == BLOCK_ORDERED;
    if (attribute == CUDA_POINTER_START || attribute == CUDA_POINTER_MAPPING_START)
        put_word(value, block->at.addr);
    if (attribute == CUDA_POINTER_SIZE || attribute == CUDA_POINTER_MAPPING_SIZE)
        put_word(value, block->at.size);
    if (attribute == CUDA_POINTER_BUFFER_ID || attribute == CUDA_POINTER_BLOCK_ID)
        put_word(value, block->serial);
    if (attribute == CUDA_POINTER_IPC_CAPABLE) put_flag(value, is_sharable(block));
    if (attribute == CUDA_POINTER_CONTEXT && !is_ordered)
        put_word(value, (uintptr_t)block->context.handle);
    if (attribute == CUDA_POINTER_POOL && is_ordered)
        put_word(value, (uintptr_t)pools_default(block->at.device));
    if (attribute == CUDA_POINTER_SYNC_COPIES) put_flag(value, !block->relaxed_copies);
    if (attribute == CUDA_POINTER_EXPORT_TYPES) put_flag(value, false);
    /* The driver calls spilled memory the host's, and a library such as MPI would then read it on
     * the CPU, where it is not mapped. */
    if (attribute == CUDA_POINTER_TYPE)
        memcpy(value, &(unsigned){CUDA_DEVICE_MEMORY}, sizeof(unsigned));
    int device = attribute == CUDA_POINTER_DEVICE ? lookup_spilling_device(as_pointer(addr)) : -1;
    if (device >= 0) memcpy(value, &device, sizeof device);
    if (attribute == CUDA_POINTER_ON_HOST) put_word(value, 0);
}

HOOK(cuPointerGetAttribute, cuPointerGetAttribute, 4000, LEGACY, void *value, unsigned attribute,
     cuda_u64 addr) {
    struct block block;
    enum whose whose = find(addr, need_of(attribute), &block);
    cuda_result result =
        REAL(cuPointerGetAttribute)(value, attribute, whose == DEAD ? stranger() : addr);
    if (result != CUDA_OK || whose != LIVE) return result;
    correct(&block, addr, attribute, value);
    return attribute == CUDA_POINTER_ON_HOST ? CUDA_INVALID_VALUE : CUDA_OK;
}

HOOK(cuPointerGetAttributes, cuPointerGetAttributes, 7000, LEGACY, unsigned count,
     const unsigned *attributes, void *const *values, cuda_u64 addr) {
    enum need need = NEEDS_NOTHING;
    for (unsigned i = 0; attributes && i < count; i++)
        if (need_of(attributes[i]) > need) need = need_of(attributes[i]);
    struct block block;
    enum whose whose = find(addr, need, &block);
    cuda_result result =
        REAL(cuPointerGetAttributes)(count, attributes, values, whose == DEAD ? stranger() : addr);
    for (unsigned i = 0; result == CUDA_OK && attributes && i < count; i++) {
        if (whose == LIVE) correct(&block, addr, attributes[i], values[i]);
        if (whose == DEAD && attributes[i] == CUDA_POINTER_ON_HOST) put_word(values[i], addr);
    }
    return result;
}

/* Libraries for RDMA set this on each buffer. Our pages always have it, and CUDA refuses to set it
 * on them. */
HOOK(cuPointerSetAttribute, cuPointerSetAttribute, 6000, LEGACY, const void *value,
     unsigned attribute, cuda_u64 addr) {
    struct block block;
    if (!value || attribute != CUDA_POINTER_SYNC_COPIES || find(addr, NEEDS_DEVICE, &block) != LIVE)
        return REAL(cuPointerSetAttribute)(value, attribute, addr);
    relocate_is_forbidden = true;
    share_note_registration(addr);
    tracked_relax_copies(addr, !*(const unsigned char *)value);
    return CUDA_OK;
}

/* Libraries ask this to tell mapped memory from cuMemAlloc's, and would take one page for all. */
HOOK(cuMemRetainAllocationHandle, cuMemRetainAllocationHandle, 11000, LEGACY, cuda_u64 *handle,
     void *ptr) {
    if (find((uintptr_t)ptr, NEEDS_DEVICE, &(struct block){0}) != NOT_OURS)
        return CUDA_INVALID_VALUE;
    return REAL(cuMemRetainAllocationHandle)(handle, ptr);
}
