#include "captures.h"

#include "../core.h"
#include "../gate.h"
#include "../pending.h"
#include "framework.h"

static void end_one(struct device *dev) {
    dev->framework_captures--;
    gate_open(dev->index);
}

/* There is no last poll, as there is in kintsu_capture_begin: the capture may have begun. */
kintsu_status kintsu_framework_capture_begin(int device) {
    struct device *dev;
    TRY(core_lock_device(device, &dev));
    dev->framework_captures++;
    dev->framework_capture_seen = false;
    gate_shut(dev->index);
    device_unlock(dev);
    gate_drain(dev->index);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_capture_end(int device) {
    struct device *dev;
    TRY(core_lock_device(device, &dev));
    if (dev->framework_captures) end_one(dev);
    device_unlock(dev);
    return KINTSU_OK;
}

kintsu_status captures_end_if_over(struct device *dev) {
    if (LIKELY(!dev->framework_captures) || !dev->framework_capture_seen) return KINTSU_OK;
    bool goes_on;
    TRY(pending_any_lasting_captured(dev, &goes_on));
    while (!goes_on && dev->framework_captures)
        end_one(dev);
    return KINTSU_OK;
}
