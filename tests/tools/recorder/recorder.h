/* test_recorder: what the library writes. test_recording_report.c has what the command makes of it.
 */
#ifndef KINTSU_TESTS_RECORDER_H
#define KINTSU_TESTS_RECORDER_H

#include "../command.h"
#include "../playback.h"
#include "support/fixture.h"

#include <sys/types.h>

#define FILE_NAME "run.kintsu"

/* Looped tests run with and without the mapping. */
void start_in_mode(int mapped);

uint64_t size_of(const char *path);

/* Without its folder. Empty if there is no recording. */
const char *recorded_name(void);

/* The second ends the capture. Its text is valid until the next. */
void capture_stderr(void);
const char *captured_stderr(void);

uint64_t next_random(uint64_t *state);

/* Mixed sizes on two streams, with holds and trims. Gives a hash of where the blocks went. */
uint64_t churn(uint64_t seed, int rounds, void **blocks, int count);

/* Gives the status as waitpid does. */
int wait_for(pid_t child);

void add_tests_of_events(TCase *tests);
void add_tests_of_endings(TCase *tests);
void add_tests_of_files(TCase *tests);
void add_tests_of_signals(TCase *tests);

#endif
