#include "internal.h"

#include "api/generation.h"
#include "api/sleep.h"
#include "process/core.h"
#include "process/pinned.h"
#include "record/control.h"
#include "share/send.h"

kintsu_status core_reset(const struct driver *driver) {
    TRY(core_usable());
    ipc_handles_reset();
    recording_reset();
    generations_destroy_all();
    kintsu_status unpinned = pinned_destroy();
    kintsu_status status = core_start_afresh(driver);
    sleep_forget_tags();
    return status == KINTSU_OK ? unpinned : status;
}
