#include "recording_sleep.h"

bool recording_sleep_note(struct recording_sleep *sleep, const struct snapshot_device *device,
                          enum record_sleep what, uint64_t address, const struct life *life) {
    uint32_t index = life ? (uint32_t)(life - device->lives.items) : NEVER;
    struct sleep_turn turn = {what, index, what == RECORD_WOKE ? index : device->events.count};
    if (what == RECORD_SLEEPS) {
        (void)table_get_index(&sleep->woken, index, &turn.first);
        return table_put_index(&sleep->sleepers, address, turn.first) &&
               ARRAY_PUSH(sleep->turns, turn);
    }
    /* It may have gone to sleep before the file began. */
    if (!table_get_index(&sleep->sleepers, address, &turn.first) || turn.first == NEVER)
        return true;
    return table_put_index(&sleep->sleepers, address, NEVER) &&
           (what != RECORD_WOKE || table_put_index(&sleep->woken, index, turn.first)) &&
           ARRAY_PUSH(sleep->turns, turn);
}

bool recording_sleep_finish(const struct recording_sleep *sleep, struct snapshot_device *device) {
    if (!sleep->turns.count) return true;
    if (!ARRAY_MAKE_ROOM(device->whole_lives, device->lives.count)) return false;
    struct life *whole = device->whole_lives.items;
    for (uint32_t i = 0; i < device->lives.count; i++)
        whole[i] = device->lives.items[i];
    for (uint32_t i = 0; i < sleep->turns.count; i++) {
        struct sleep_turn turn = sleep->turns.items[i];
        struct life *first = &whole[turn.first];
        first->died = first->freed = turn.what == RECORD_SLEEPS ? NEVER : turn.value;
        if (turn.what != RECORD_WOKE) continue;
        first->died = device->lives.items[turn.value].died;
        first->freed = device->lives.items[turn.value].freed;
        if (turn.value != turn.first) whole[turn.value].size = 0;
    }
    for (uint32_t i = 0; i < device->lives.count; i++)
        if (whole[i].size) whole[device->whole_lives.count++] = whole[i];
    return true;
}

void recording_sleep_destroy(struct recording_sleep *sleep) {
    table_destroy(&sleep->sleepers);
    table_destroy(&sleep->woken);
    ARRAY_FREE(sleep->turns);
}
