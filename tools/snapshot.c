#include "snapshot.h"

#include <string.h>

void snapshot_destroy(struct snapshot *snapshot) {
    for (int i = 0; i < SNAPSHOT_MAX_DEVICES; i++) {
        VECTOR_FREE(snapshot->devices[i].lives);
        VECTOR_FREE(snapshot->devices[i].spares);
        VECTOR_FREE(snapshot->devices[i].releases);
    }
    VECTOR_FREE(snapshot->sites);
    vector_free(snapshot->text, snapshot->text_capacity);
    memset(snapshot, 0, sizeof *snapshot);
}
