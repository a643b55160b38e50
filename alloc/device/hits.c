#include "hits.h"

void hit_wait_for_lock(struct device *dev) {
    lock_acquire(&dev->hit_lock);
    if (dev->admits_hits) dev->has_had_hits = true;
}

bool hit_lock_slowly(struct device *dev) {
    if (device_is_locked_here(dev)) return false;
    hit_wait_for_lock(dev);
    shards_close(&dev->shards);
    return true;
}

bool hit_open_shard(struct device *dev, kintsu_stream stream) {
    struct stream_clock *clock = table_get(&dev->streams.attached, (uintptr_t)stream);
    return clock && !clock->is_frameworks && hits_are_allowed(dev) && !any_capture_is_announced() &&
           shard_open(&dev->shards, clock);
}

void hits_admit(struct device *dev) {
    dev->has_had_hits = false;
    atomic_store_explicit(&dev->admits_hits, true, memory_order_relaxed);
    lock_release(&dev->hit_lock);
}

bool hits_shut_out(struct device *dev) {
    lock_acquire(&dev->hit_lock);
    atomic_store_explicit(&dev->admits_hits, false, memory_order_relaxed);
    device_settle(dev);
    return dev->has_had_hits;
}

kintsu_status hits_admit_while_flushing(struct device *dev) {
    if (!dev->memory.queue.entries.count) return KINTSU_OK;
    hits_admit(dev);
    kintsu_status status = queue_flush(&dev->memory.queue);
    (void)hits_shut_out(dev);
    return status;
}
