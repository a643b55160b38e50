#include "captures.h"

#include "../core.h"
#include "../gate.h"
#include "../pending.h"
#include "framework.h"

static unsigned *count_of(struct device *dev, bool is_foreign) {
    return is_foreign ? &dev->foreign_captures : &dev->framework_captures;
}

static void end_one(struct device *dev, bool is_foreign) {
    --*count_of(dev, is_foreign);
    gate_open(dev->index);
}

/* There is no last poll, as there is in kintsu_capture_begin: the capture may have begun. */
static kintsu_status begin(int device, bool is_foreign) {
    struct device *dev;
    TRY(core_lock_device(device, &dev));
    ++*count_of(dev, is_foreign);
    if (!is_foreign) {
        dev->framework_capture_seen = dev->announcer_has_lasting_stream = false;
        dev->announcer = pthread_self();
    }
    gate_shut(dev->index);
    device_unlock(dev);
    gate_drain(dev->index);
    return KINTSU_OK;
}

static kintsu_status end(int device, bool is_foreign) {
    struct device *dev;
    TRY(core_lock_device(device, &dev));
    if (*count_of(dev, is_foreign)) end_one(dev, is_foreign);
    device_unlock(dev);
    return KINTSU_OK;
}

kintsu_status kintsu_framework_capture_begin(int device) {
    return begin(device, false);
}

kintsu_status kintsu_framework_capture_end(int device) {
    return end(device, false);
}

kintsu_status kintsu_framework_foreign_capture_begin(int device) {
    return begin(device, true);
}

kintsu_status kintsu_framework_foreign_capture_end(int device) {
    return end(device, true);
}

static bool is_announcer(const struct device *dev) {
    return dev->framework_captures && pthread_equal(dev->announcer, pthread_self());
}

void captures_expect_on_lasting_stream(struct device *dev) {
    if (is_announcer(dev)) dev->announcer_has_lasting_stream = true;
}

/* The announcer begins its capture before it comes here again. */
kintsu_status captures_end_if_over(struct device *dev) {
    if (LIKELY(!dev->framework_captures)) return KINTSU_OK;
    if (!dev->framework_capture_seen && !(dev->announcer_has_lasting_stream && is_announcer(dev)))
        return KINTSU_OK;
    bool goes_on;
    TRY(pending_any_lasting_captured(dev, &goes_on));
    while (!goes_on && dev->framework_captures)
        end_one(dev, false);
    return KINTSU_OK;
}
