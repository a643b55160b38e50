#include "pool.h"

#include "backup.h"
#include "base/host.h"

/* An id is a serial number times MAX_DEVICES, plus the device. */
static _Atomic uint64_t last_serial;

kintsu_status pool_create(struct heaps *heaps, int device, struct pool **out) {
    struct pool *pool = host_alloc(sizeof *pool);
    kintsu_status status = pool ? heap_init(heaps, &pool->heap, HEAP_POOL) : KINTSU_ERR_HOST_MEMORY;
    if (status != KINTSU_OK) {
        host_free(pool);
        return status;
    }
    pool->heap.pool = pool->capture.pool = pool;
    pool->id = ++last_serial * MAX_DEVICES + (uint64_t)device;
    *out = pool;
    return KINTSU_OK;
}

bool pool_is_draining(const struct pool *pool) {
    for (size_t i = 0; i < pool->replays.count; i++)
        if (!mark_has_passed(pool->replays.items[i])) return true;
    return false;
}

uint64_t pool_free_bytes(const struct pool *pool) {
    uint64_t bytes = pool->heap.held_bytes;
    LIST_EACH(free_list, list, &pool->heap.lists, heap_link) {
        bytes += list->free_bytes;
    }
    return bytes;
}

void pool_destroy(struct captures *captures, struct pool *pool) {
    if (pool->capture.end) captures_end_pool(captures, &pool->capture);
    for (size_t i = 0; i < pool->replays.count; i++)
        pool->replays.items[i].clock->refs--;
    host_free(pool->replays.items);
    backup_clear(&pool->heap, false);
    heap_destroy(&pool->heap);
    host_free(pool);
}
