/* Pinned buffers. Unless the simulator is backed, they are addresses that nobody may touch. */
#include "state.h"

#include <string.h>
#include <sys/mman.h>

#define COPY_OWNER (UINT64_MAX - 1)

static kintsu_status pin(void *ctx, int device, uint64_t bytes, enum pinned_use use, void **host) {
    SIM_DEVICE_ENTRY(sim, ctx, device);
    int kind = use == PINNED_FOR_PROGRAM ? MAP_SHARED : MAP_PRIVATE;
    void *start = bytes > sim->config.host_bytes - sim->counts.pinned_bytes
                      ? MAP_FAILED
                      : mmap(NULL, bytes, sim->config.backed ? PROT_READ | PROT_WRITE : PROT_NONE,
                             kind | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED)
        return fail(KINTSU_ERR_NO_MEMORY, "the host has no room for %" PRIu64 " bytes", bytes);
    SIM_MAKE_ROOM(sim->buffers, 1);
    sim->buffers.items[sim->buffers.count++] = (struct sim_buffer){start, bytes};
    sim->counts.pinned_bytes += bytes;
    sim->counts.pins++;
    *host = start;
    return KINTSU_OK;
}

static struct sim_buffer *buffer_holding(struct sim *sim, const char *start, uint64_t bytes) {
    for (size_t i = 0; i < sim->buffers.count; i++) {
        struct sim_buffer *buffer = &sim->buffers.items[i];
        if (buffer->start <= start && start + bytes <= buffer->start + buffer->bytes) return buffer;
    }
    return NULL;
}

bool sim_is_pinned(struct sim *sim, const void *ptr) {
    SIM_LOCKED(sim);
    return buffer_holding(sim, ptr, 1) != NULL;
}

static kintsu_status unpin(void *ctx, int device, void *host, uint64_t bytes) {
    SIM_DEVICE_ENTRY(sim, ctx, device);
    /* The real driver was seen to wait, and what must not wait has to allow for that. */
    TRY(sim_synchronize(sim, "unpin", device, true));
    struct sim_buffer *buffer = buffer_holding(sim, host, bytes);
    if (!buffer || buffer->bytes != bytes)
        return sim_crash(sim, "unpin of %p, which is not one whole buffer", host);
    munmap(host, bytes);
    *buffer = sim->buffers.items[--sim->buffers.count];
    sim->counts.pinned_bytes -= bytes;
    return KINTSU_OK;
}

/* The bytes move at once, but the work goes on until someone waits for it. */
static kintsu_status copy_pinned(void *ctx, int device, uint64_t addr, void *host, uint64_t bytes,
                                 bool to_host) {
    SIM_DEVICE_ENTRY(sim, ctx, device);
    if (!buffer_holding(sim, host, bytes))
        return sim_crash(sim, "a copy at %p leaves its pinned buffer", host);
    struct sim_stream *legacy = NULL;
    TRY(sim_stream_of_device(sim, "copy_pinned", device, STREAM_LEGACY, &legacy));
    TRY(sim_require_uncaptured(sim, "copy_pinned", legacy));
    uint64_t violations = sim->counts.violations;
    sim_usage_launch(sim, legacy, &(struct sim_node){addr, bytes, COPY_OWNER}, 1);
    if (sim->config.backed && sim->counts.violations == violations)
        memcpy(to_host ? host : as_pointer(addr), to_host ? as_pointer(addr) : host, bytes);
    sim->counts.copied_bytes += bytes;
    return KINTSU_OK;
}

void sim_pinned_fill_table(struct driver *driver) {
    driver->pin = pin;
    driver->unpin = unpin;
    driver->copy_pinned = copy_pinned;
}

void sim_pinned_destroy(struct sim *sim) {
    for (size_t i = 0; i < sim->buffers.count; i++)
        munmap(sim->buffers.items[i].start, sim->buffers.items[i].bytes);
    free(sim->buffers.items);
}
