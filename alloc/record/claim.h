/* Choosing a recording's file, so that processes which were given one path each get their own. */
#ifndef KINTSU_RECORD_CLAIM_H
#define KINTSU_RECORD_CLAIM_H

#include "file.h"

#include <kintsu/kintsu.h>
#include <limits.h>

/* When the run began, in nanoseconds since 1970. `kintsu run` sets it. */
#define RECORD_RUN_VARIABLE "KINTSU_RUN_BEGAN"

/* Gives an empty, locked file and its absolute path: `wanted`, with the rank in it if the job has
 * several, and a number if that is taken. A recording of an earlier run, or an earlier one of this
 * process, is replaced. What is no recording is never touched. */
kintsu_status record_claim(const char *wanted, char path[PATH_MAX], int *fd);

/* Gives the absolute path, unless a claim is bound to fail. Changes no file. */
kintsu_status record_check_path(const char *wanted, char path[PATH_MAX]);

/* Gives `file`, which was claimed as `path`, its name for the earlier part, and claims the path
 * afresh. Links are followed. Gives 0 or an errno. */
int record_claim_again(const char *path, const struct record_file *file, int *fd);

#endif
