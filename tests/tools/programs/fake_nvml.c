/* Stands in for libnvidia-ml.so.1. Each count of the GPUs reads the next line of the file that
 * FAKE_NVML names, and the last line stays. A line has, for each GPU, its minor number, NUMA node,
 * MiB in use and count of processes, and then each one's id and MiB. -1 means that it is not known.
 */
#include <stdio.h>
#include <stdlib.h>

enum {
    OK = 0,
    NOT_SUPPORTED = 3,
    TOO_SMALL = 7,
    WRONG_VERSION = 25
};

enum {
    MINOR,
    NODE,
    USED,
    COUNT,
    PROCESSES
};

struct memory {
    unsigned version;
    unsigned long long total, reserved, free, used;
};

struct process {
    unsigned pid;
    unsigned long long bytes;
    unsigned instances[2];
};

static FILE *script;
static long numbers[4096];
static long *gpus[8];

int nvmlInit_v2(void) {
    const char *path = getenv("FAKE_NVML");
    script = path ? fopen(path, "r") : NULL;
    return script ? OK : NOT_SUPPORTED;
}

const char *nvmlErrorString(int result) {
    return result == NOT_SUPPORTED ? "Not Supported" : "Unknown Error";
}

int nvmlDeviceGetCount_v2(unsigned *count) {
    static char line[16384];
    (void)!fgets(line, sizeof line, script);
    long *end = numbers;
    for (char *at = line, *next;; at = next, end++) {
        *end = strtol(at, &next, 10);
        if (next == at) break;
    }
    *count = 0;
    for (long *gpu = numbers; gpu < end; gpu += PROCESSES + 2 * gpu[COUNT])
        gpus[(*count)++] = gpu;
    return OK;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, long **gpu) {
    *gpu = gpus[index];
    return (*gpu)[MINOR] < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetName(const long *gpu, char *name, unsigned capacity) {
    (void)snprintf(name, capacity, "Fake %ld", gpu[MINOR]);
    return OK;
}

int nvmlDeviceGetMinorNumber(const long *gpu, unsigned *minor) {
    *minor = (unsigned)gpu[MINOR];
    return OK;
}

int nvmlDeviceGetNumaNodeId(const long *gpu, unsigned *node) {
    *node = (unsigned)gpu[NODE];
    return gpu[NODE] < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetMemoryInfo_v2(const long *gpu, struct memory *memory) {
    if (memory->version != 0x2000028) return WRONG_VERSION;
    memory->total = 80ULL << 30;
    memory->used = (unsigned long long)gpu[USED] << 20;
    return gpu[USED] < 0 ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetComputeRunningProcesses_v2(const long *gpu, unsigned *count,
                                            struct process *list) {
    unsigned capacity = *count;
    *count = (unsigned)gpu[COUNT];
    if (capacity < *count) return TOO_SMALL;
    for (const long *at = gpu + PROCESSES; at < gpu + PROCESSES + 2 * gpu[COUNT]; at += 2)
        *list++ = (struct process){.pid = (unsigned)at[0],
                                   .bytes = at[1] < 0 ? ~0ULL : (unsigned long long)at[1] << 20};
    return OK;
}

/* Every process draws too. */
int nvmlDeviceGetGraphicsRunningProcesses_v2(const long *gpu, unsigned *count,
                                             struct process *list) {
    return nvmlDeviceGetComputeRunningProcesses_v2(gpu, count, list);
}
