#include "sleep.h"

#include "base/host.h"
#include "capacity.h"
#include "device/sleep.h"
#include "process/core.h"
#include "process/oom.h"
#include "record/recorder.h"

#include <string.h>

/* Each tag that is used takes a few reservations of addresses on each device. */
#define MAX_TAGS 256
#define MAX_TAG_BYTES 255
#define SHOWN_TAGS 8

/* ---- Tags. They are added under the core's lock, and last for good. ---- */

static char *tags[MAX_TAGS];
static _Atomic size_t tag_count;

static const char *find_tag(const char *name) {
    for (size_t i = 0, count = tag_count; i < count; i++)
        if (tags[i] == name || strcmp(tags[i], name) == 0) return tags[i];
    return NULL;
}

static kintsu_status add_tag(const char *name, const char **tag) {
    size_t length = strnlen(name, MAX_TAG_BYTES + 1);
    if (!length || length > MAX_TAG_BYTES)
        return fail(KINTSU_ERR_ARGUMENT, "a tag must have from 1 to %d bytes", MAX_TAG_BYTES);
    *tag = find_tag(name);
    if (*tag) return KINTSU_OK;
    if (tag_count == MAX_TAGS)
        return fail(KINTSU_ERR_ARGUMENT, "a process can have only %d different tags", MAX_TAGS);
    char *copy = host_alloc(length + 1);
    if (!copy) return KINTSU_ERR_HOST_MEMORY;
    *tag = tags[tag_count] = memcpy(copy, name, length + 1);
    tag_count++;
    return KINTSU_OK;
}

kintsu_status kintsu_set_tag(const char *name, const char **previous) {
    TRY(core_usable());
    const char *tag = name ? find_tag(name) : NULL;
    if (name && !tag) {
        core_lock();
        kintsu_status status = add_tag(name, &tag);
        core_unlock();
        TRY(status);
    }
    const char *before = core_thread.tag;
    core_open_scopes += (unsigned)((tag != NULL) - (before != NULL));
    core_thread.tag = tag;
    if (previous) *previous = before;
    return KINTSU_OK;
}

void sleep_forget_tags(void) {
    while (tag_count)
        host_free(tags[--tag_count]);
}

/* A misspelt tag must not pass for one that has no memory. */
static kintsu_status begin_call(const char *name, uint32_t unknown_flags, const char **tag) {
    TRY(core_usable());
    if (unknown_flags)
        return fail(KINTSU_ERR_ARGUMENT, "the flags %#x are not for this call", unknown_flags);
    *tag = name ? find_tag(name) : NULL;
    if (*tag || !name) return KINTSU_OK;
    error_set("the tag '%.*s' has never been set", MAX_TAG_BYTES, name);
    for (size_t i = 0; i < min_u64(tag_count, SHOWN_TAGS); i++)
        error_append("%s '%.64s'", i ? "," : "; there is", tags[i]);
    return KINTSU_ERR_ARGUMENT;
}

/* ---- Sleeping and waking. All devices are checked before any is changed. ---- */

static void record_usage(void) {
    EACH_OPEN_DEVICE(dev) {
        if (recorder_is_on()) recorder_usage(dev, 0);
    }
}

static kintsu_status sleep_everywhere(const char *tag, bool keeps) {
    EACH_OPEN_DEVICE(dev) {
        TRY(sleep_check_captures(dev));
        TRY(sleep_check(dev, tag));
    }
    kintsu_status status = KINTSU_OK;
    EACH_OPEN_DEVICE(dev) {
        if (status == KINTSU_OK) status = sleep_prepare(dev, tag, keeps);
    }
    EACH_OPEN_DEVICE(dev) {
        if (status == KINTSU_OK) status = sleep_commit(dev, tag);
    }
    bool some_sleeps = false;
    EACH_OPEN_DEVICE(dev) {
        if (status != KINTSU_OK) sleep_cancel(dev, tag);
        some_sleeps |= sleep_bytes(dev, tag) != 0;
    }
    if (status != KINTSU_OK && some_sleeps)
        error_append("; some of the memory sleeps, so repeat the call or wake it");
    record_usage();
    return status;
}

static kintsu_status settle(const char *tag) {
    EACH_OPEN_DEVICE(dev) {
        DEVICE_LOCKED(dev);
        TRY(sleep_check_captures(dev));
        TRY(sleep_settle(dev, tag));
    }
    return KINTSU_OK;
}

kintsu_status kintsu_sleep(const char *name, uint32_t flags) {
    const char *tag;
    TRY(begin_call(name, flags & ~(uint32_t)KINTSU_SLEEP_DISCARD, &tag));
    kintsu_status status = settle(tag);
    if (status == KINTSU_OK) {
        core_lock_all();
        status = sleep_everywhere(tag, !(flags & KINTSU_SLEEP_DISCARD));
        core_unlock_all();
    }
    return status == KINTSU_OK ? status : fail(status, "cannot sleep: %s", kintsu_last_error());
}

static kintsu_status make_room(struct device *dev, const char *tag, bool thoroughly) {
    TRY(sleep_check_captures(dev));
    TRY(sleep_collect(dev));
    uint64_t bytes = sleep_bytes(dev, tag);
    return bytes ? capacity_make_room(dev, bytes, thoroughly) : KINTSU_OK;
}

/* A trim has dropped the lock, so other threads may have taken the room. */
static kintsu_status wake_device(struct device *dev, const char *tag, bool keeps_backups,
                                 bool thoroughly) {
    TRY(make_room(dev, tag, thoroughly));
    TRY(sleep_check_captures(dev));
    uint64_t bytes = sleep_bytes(dev, tag);
    if (bytes > excess(dev->memory.limit, dev->memory.reserved)) return KINTSU_ERR_NO_MEMORY;
    TRY(sleep_wake(dev, tag, keeps_backups));
    if (bytes && recorder_is_on()) recorder_usage(dev, 0);
    return KINTSU_OK;
}

/* Page tables take device memory too, so what the driver calls free may not quite be enough. */
static kintsu_status take_pass(struct device *dev, const char *tag, uint32_t flags, bool wakes) {
    kintsu_status status = KINTSU_ERR_NO_MEMORY;
    for (int round = 0; round < 2 && status == KINTSU_ERR_NO_MEMORY; round++)
        status = wakes ? wake_device(dev, tag, flags & KINTSU_WAKE_KEEP_BACKUP, round)
                       : make_room(dev, tag, round);
    return status;
}

kintsu_status kintsu_wake(const char *name, uint32_t flags) {
    const char *tag;
    TRY(begin_call(name, flags & ~(uint32_t)KINTSU_WAKE_KEEP_BACKUP, &tag));
    for (int pass = 0; pass < 2; pass++) {
        EACH_OPEN_DEVICE(dev) {
            device_lock(dev);
            kintsu_status status = take_pass(dev, tag, flags, pass);
            if (status == KINTSU_ERR_NO_MEMORY)
                (void)oom_unlock_and_report(dev, sleep_bytes(dev, tag), 0, false);
            else
                device_unlock(dev);
            if (status != KINTSU_OK) return fail(status, "cannot wake: %s", kintsu_last_error());
        }
    }
    return KINTSU_OK;
}
