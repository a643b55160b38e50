/* What a run writes. An output is made as NAME.partial, which all ranks share, and takes its name
 * at the end. Each rank's own files are in a folder, NAME.work after the first output. */
#ifndef KINTSU_COMPUTE_FILES_H
#define KINTSU_COMPUTE_FILES_H

#include "plan.h"
#include "store/formats.h"
#include "store/npy.h"

#include <stdatomic.h>

#define TOP_RECORD_BYTES 12

/* All are arrays of float32, but for the top scores. */
enum file_kind {
    FILE_SCORES,     /* [damping, row, query], or the records of [damping, query, top]. */
    FILE_SELF,       /* [damping, row]. The rank's own, if only the cosines need it. */
    FILE_IFVP,       /* [row, column] */
    FILE_PROBES,     /* [damping, query, column]: the preconditioned queries. */
    FILE_SELF_PARTS, /* [group, own row, damping] */
    FILE_KINDS
};

struct file {
    struct path path;
    const char *final_path; /* NULL unless it is an output. */
    struct npy_header header;
    uint64_t bytes; /* After the header, if it has one. Zero if the run has no such file. */
    int descriptor;
    bool is_open, bypasses_cache;
    _Atomic uint64_t unflushed_bytes;
};

struct files {
    struct path folder;
    int lock;
    bool has_lock;
    uint64_t stamp; /* Tells the outputs that this run began from any other's. */
    struct file all[FILE_KINDS];
};

/* Checks that the outputs can be written, and spare the inputs. */
kintsu_status files_check(const struct request *request);

/* Takes a zeroed one. Makes the folder, and refuses if another run has it. */
kintsu_status files_claim(struct files *files, const struct request *request);

void files_describe(struct files *files, const struct request *request, const struct plan *plan);

/* Whether all are there, with their sizes, and the outputs with that stamp. */
bool files_exist(const struct files *files, uint64_t stamp);

/* Collective calls. The first refuses unless all ranks see the same outputs, and spares what an
 * earlier run left in them. The second empties them, and takes their space if it can. */
kintsu_status files_open(struct files *files, const kintsu_team *team);
kintsu_status files_start_afresh(struct files *files, const kintsu_team *team);

kintsu_status files_sync(struct files *files);

/* Writes out and drops what the file cache has gathered of the large ones. */
kintsu_status files_relieve_cache(struct files *files);

/* A collective call: gives the outputs their names. */
kintsu_status files_publish(struct files *files, const kintsu_team *team);

/* With `removes`, nothing is left but outputs that were published. */
void files_close(struct files *files, const kintsu_team *team, bool removes);

/* The rank's own file of that name in the folder. */
struct path files_own_path(const struct files *files, const kintsu_team *team, const char *name);

/* From any thread. Offsets start after the header. */
kintsu_status file_write(struct file *file, uint64_t offset, const void *bytes, uint64_t size);
kintsu_status file_read(const struct file *file, uint64_t offset, void *bytes, uint64_t size);

/* Makes a rename in the folder of `path` last. */
void sync_folder_of(const char *path);

#endif
