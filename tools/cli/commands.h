/* The subcommands. Each gets the arguments from its own name on, and gives false with a problem
 * that is still to be printed. One that prints problems itself gives true, and leaves the exit
 * status in `problem`. */
#ifndef KINTSU_TOOLS_CLI_COMMANDS_H
#define KINTSU_TOOLS_CLI_COMMANDS_H

#include "common/problem.h"

bool command_run(int argc, char **argv, struct problem *problem);
bool command_record(int argc, char **argv, struct problem *problem);
bool command_report(int argc, char **argv, struct problem *problem);
bool command_diff(int argc, char **argv, struct problem *problem);
bool command_top(int argc, char **argv, struct problem *problem);
bool command_doctor(int argc, char **argv, struct problem *problem);
bool command_replay(int argc, char **argv, struct problem *problem);
bool command_attribute(int argc, char **argv, struct problem *problem);
bool command_leaks(int argc, char **argv, struct problem *problem);
bool command_options(int argc, char **argv, struct problem *problem);

/* For `kintsu doctor --watch`. Samples until the process ends, a signal comes, or `samples` (if not
 * zero) have been taken. */
bool watch_process(uint32_t pid, double seconds, uint64_t samples, const char *root,
                   struct problem *problem);

#endif
