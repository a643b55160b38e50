#include "core.h"

#include "device/open.h"
#include "driver/teardown.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

_Thread_local struct core_thread core_thread;
struct device *_Atomic core_devices[MAX_DEVICES];
struct device *_Atomic core_only_device;
atomic_uint core_open_scopes;
struct lock core_pinned_lock;

static const struct driver *_Atomic active_driver;
static _Atomic uint64_t open_mask;
static bool forked; /* Written only while a child has one thread. */

/* Guards what follows, and the writing of all the above. */
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static const struct driver *chosen_driver; /* By core_reset. */
static struct options options;
static bool options_loaded;
static struct oom_handler oom_handler;

void core_lock(void) {
    (void)pthread_mutex_lock(&mutex);
}

void core_unlock(void) {
    (void)pthread_mutex_unlock(&mutex);
}

/* A child of a process that has not loaded the driver may use it. */
void core_enter_forked_child(void) {
    if (!active_driver) return;
    forked = true;
    open_mask = 0;
    core_only_device = NULL;
    for (int i = 0; i < MAX_DEVICES; i++)
        core_devices[i] = NULL;
}

bool core_is_interrupted(void) {
    if (UNLIKELY(announcements_are_locked_here() || lock_is_mine(&core_pinned_lock))) return true;
    EACH_OPEN_DEVICE(dev)
        if (device_is_locked_here(dev)) return true;
    return false;
}

kintsu_status core_usable(void) {
    if (UNLIKELY(core_is_interrupted()))
        return fail(KINTSU_ERR_BUSY,
                    "this call comes from a signal handler that interrupted kintsu");
    if (!forked) return KINTSU_OK;
    return fail(KINTSU_ERR_FORKED, "this process was forked after its parent had used kintsu, and "
                                   "CUDA does not survive a fork: start it with exec or spawn");
}

static kintsu_status load_options(void) {
    if (options_loaded) return KINTSU_OK;
    options_init(&options);
    const char *text = getenv("KINTSU_CONF"); /* NOLINT(concurrency-mt-unsafe) */
    if (text && options_parse(&options, text) != KINTSU_OK)
        return fail(KINTSU_ERR_OPTION, "KINTSU_CONF: %s", kintsu_last_error());
    options_loaded = true;
    return KINTSU_OK;
}

kintsu_status core_options(struct options *copy) {
    TRY(core_usable());
    MUTEX_LOCKED(&mutex);
    kintsu_status status = load_options();
    *copy = options;
    return status;
}

kintsu_status core_driver(const struct driver **driver) {
    TRY(core_usable());
    *driver = active_driver;
    if (LIKELY(*driver)) return KINTSU_OK;
    MUTEX_LOCKED(&mutex);
    TRY(load_options());
    *driver = chosen_driver;
    if (!*driver) TRY(driver_cuda_load(driver));
    active_driver = *driver;
    return KINTSU_OK;
}

kintsu_status core_resolve_device(int *index) {
    const struct driver *driver;
    TRY(core_driver(&driver));
    if (*index == KINTSU_CURRENT_DEVICE) {
        TRY(driver->current_device(driver->ctx, index));
        if (*index < 0) *index = 0;
    }
    if (*index >= 0 && *index < driver->device_count) return KINTSU_OK;
    return fail(KINTSU_ERR_ARGUMENT, "there is no device %d: this process sees %d", *index,
                driver->device_count);
}

kintsu_status core_open_device(int index) {
    MUTEX_LOCKED(&mutex);
    if (core_device(index)) return KINTSU_OK;
    struct device *dev;
    TRY(device_create(active_driver, index, &options, &dev));
    core_devices[index] = dev;
    core_only_device = open_mask ? NULL : dev;
    open_mask |= bit(index);
    return KINTSU_OK;
}

kintsu_status core_if_open(int *index, kintsu_status (*action)(struct device *, void *),
                           void *data) {
    TRY(core_resolve_device(index));
    struct device *dev = core_device(*index);
    if (!dev) return KINTSU_OK;
    DEVICE_LOCKED(dev);
    return action(dev, data);
}

uint64_t core_open_mask(void) {
    return open_mask;
}

void core_lock_all(void) {
    core_lock();
    EACH_OPEN_DEVICE(dev)
        device_lock(dev);
}

void core_unlock_all(void) {
    EACH_OPEN_DEVICE(dev)
        device_unlock(dev);
    core_unlock();
}

struct oom_handler core_oom_handler(void) {
    MUTEX_LOCKED(&mutex);
    return oom_handler;
}

kintsu_status kintsu_set_oom_callback(kintsu_oom_callback callback, void *user) {
    TRY(core_usable());
    MUTEX_LOCKED(&mutex);
    oom_handler = (struct oom_handler){callback, user};
    return KINTSU_OK;
}

kintsu_status core_merge_options(struct options *next, const struct options *changes) {
    for (uint64_t given = changes->given; given; given &= given - 1) {
        int option = lowest_bit(given);
        const struct option_row *row = options_row((size_t)option);
        if (row->start_only && open_mask && changes->value[option] != next->value[option])
            return fail(KINTSU_ERR_OPTION, "option '%s' must be set before a device is first used",
                        row->name);
        next->value[option] = changes->value[option];
    }
    if (changes->given & bit(OPT_RECORD))
        memcpy(next->record_path, changes->record_path, sizeof next->record_path);
    return KINTSU_OK;
}

kintsu_status core_apply_options(const struct options *changes) {
    TRY(load_options());
    struct options next = options;
    TRY(core_merge_options(&next, changes));
    options = next;
    EACH_OPEN_DEVICE(dev) {
        dev->options = options;
        if (changes->given & bit(OPT_LIMIT)) dev->memory.limit = options_limit(&options);
    }
    return KINTSU_OK;
}

kintsu_status kintsu_get_option(const char *name, uint64_t *value) {
    if (!name || !value)
        return fail(KINTSU_ERR_ARGUMENT, "an option needs a name and a place for its value");
    TRY(core_usable());
    enum option option;
    TRY(options_find(name, &option));
    MUTEX_LOCKED(&mutex);
    TRY(load_options());
    *value = options.value[option];
    return KINTSU_OK;
}

kintsu_status core_start_afresh(const struct driver *driver) {
    kintsu_status status = KINTSU_OK;

    core_only_device = NULL;
    for (; open_mask; open_mask &= open_mask - 1) {
        int index = lowest_bit(open_mask);
        kintsu_status destroyed = device_destroy(core_device(index));
        core_devices[index] = NULL;
        if (status == KINTSU_OK) status = destroyed;
    }
    core_thread = (struct core_thread){0};
    framework_is_present = false;
    active_driver = NULL;
    chosen_driver = driver;
    options_loaded = false;
    oom_handler = (struct oom_handler){0};
    return status;
}

void core_begin_teardown(int device, bool is_reset) {
    teardown_begin(device, is_reset);
    EACH_OPEN_DEVICE(dev) {
        device_lock(dev);
        device_unlock(dev);
    }
}
