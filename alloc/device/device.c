#include "device.h"

atomic_bool framework_is_present;

bool device_lock_soon(struct device *dev) {
    if (device_is_locked_here(dev) || !lock_acquire_soon(&dev->lock)) return false;
    if (!lock_acquire_soon(&dev->hit_lock)) {
        lock_release(&dev->lock);
        return false;
    }
    if (!shards_close_soon(&dev->shards)) {
        device_unlock(dev);
        return false;
    }
    device_settle(dev);
    return true;
}

uint64_t device_users(const struct device *dev) {
    uint64_t mask = dev->memory.access_mask;
    LIST_EACH(stream_clock, clock, &dev->clocks.all, link) {
        mask |= bit(clock->device);
    }
    return mask;
}
