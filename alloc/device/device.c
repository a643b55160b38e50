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
