/* The simulator's life, and its devices. */
#include "base/units.h"
#include "state.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static bool device_exists(const struct sim *sim, int device) {
    return device >= 0 && device < sim->config.device_count;
}

static kintsu_status open_device(void *ctx, int device, struct driver_device *info) {
    SIM_ENTRY(sim, ctx);
    if (!device_exists(sim, device))
        return fail(KINTSU_ERR_ARGUMENT, "there is no device %d", device);
    sim->counts.context_mask |= UINT64_C(1) << device;
    *info = (struct driver_device){.granularity = sim->config.granularity,
                                   .total_bytes = sim->config.capacity_bytes,
                                   .has_device_events = !sim->config.no_device_events};
    return KINTSU_OK;
}

static kintsu_status can_access_peer(void *ctx, int device, int peer, bool *peer_can_access) {
    SIM_DEVICE_ENTRY(sim, ctx, device);
    if (!device_exists(sim, peer)) return fail(KINTSU_ERR_ARGUMENT, "there is no device %d", peer);
    *peer_can_access = peer == device || !sim->config.no_peers;
    return KINTSU_OK;
}

static uint64_t now_ns(void *ctx) {
    struct sim *sim = ctx;
    SIM_LOCKED(sim);
    return sim->now_ns;
}

static struct sim_config with_defaults(const struct sim_config *given) {
    struct sim_config config = given ? *given : (struct sim_config){0};
    if (!config.device_count) config.device_count = 1;
    if (!config.capacity_bytes) config.capacity_bytes = 80 * GIB;
    if (!config.host_bytes) config.host_bytes = KIB * GIB;
    if (!config.granularity) config.granularity = 2 * MIB;
    if (!config.address_space_bytes) config.address_space_bytes = 64 * KIB * GIB;
    KINTSU_ASSERT(config.device_count > 0 && config.device_count <= MAX_DEVICES);
    KINTSU_ASSERT((config.granularity & (config.granularity - 1)) == 0);
    KINTSU_ASSERT(!config.backed || config.granularity >= (uint64_t)sysconf(_SC_PAGESIZE));
    return config;
}

struct sim *sim_create(const struct sim_config *config) {
    struct sim *sim = calloc(1, sizeof *sim);
    if (!sim) return NULL;
    if (pthread_key_create(&sim->thread_key, sim_thread_exit) != 0) {
        free(sim);
        return NULL;
    }
    pthread_mutex_init(&sim->lock, NULL);
    list_init(&sim->threads);
    list_init(&sim->captures);
    sim->config = with_defaults(config);
    sim->now_ns = 1; /* Callers may take zero for "never". */
    sim->driver = (struct driver){.ctx = sim,
                                  .device_count = sim->config.device_count,
                                  .open_device = open_device,
                                  .can_access_peer = can_access_peer,
                                  .now_ns = now_ns};
    sim_memory_fill_table(&sim->driver);
    sim_pinned_fill_table(&sim->driver);
    sim_streams_fill_table(&sim->driver);
    sim_events_fill_table(&sim->driver);
    sim->backing_file = sim->config.backed ? memfd_create("kintsu-sim", MFD_CLOEXEC) : -1;
    if (sim->config.backed && sim->backing_file < 0) {
        sim_destroy(sim);
        return NULL;
    }
    return sim;
}

void sim_device_reset(struct sim *sim, int device) {
    SIM_LOCKED(sim);
    KINTSU_ASSERT(device_exists(sim, device));
    sim_streams_reset(sim, device);
    sim_events_reset(sim, device);
    sim_memory_reset(sim, device);
}

void sim_destroy(struct sim *sim) {
    if (!sim) return;
    pthread_key_delete(sim->thread_key);
    for (int device = 0; device < sim->config.device_count; device++)
        sim_device_reset(sim, device);
    sim_streams_destroy(sim);
    sim_events_destroy(sim);
    sim_order_destroy(sim);
    sim_memory_destroy(sim);
    sim_pinned_destroy(sim);
    if (sim->backing_file >= 0) close(sim->backing_file);
    pthread_mutex_destroy(&sim->lock);
    free(sim);
}

const struct driver *sim_driver(struct sim *sim) {
    return &sim->driver;
}

uint64_t sim_fail_at(struct sim *sim, uint64_t nth, bool persist) {
    SIM_LOCKED(sim);
    uint64_t faults = sim->faults;
    sim->faults = 0;
    sim->calls_until_fault = nth;
    sim->fault_persists = persist;
    return faults;
}

void sim_on_wait(struct sim *sim, void (*hook)(void *user), void *user) {
    SIM_LOCKED(sim);
    sim->wait_hook = hook;
    sim->wait_user = user;
}

struct sim_counts sim_counts(struct sim *sim) {
    SIM_LOCKED(sim);
    sim->counts.reservations = sim->reservations.count;
    return sim->counts;
}

const char *sim_violation(struct sim *sim) {
    SIM_LOCKED(sim);
    return sim->counts.violations ? sim->violation : NULL;
}
