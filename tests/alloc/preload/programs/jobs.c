/* Programs whose summaries, recordings and endings are looked at. A comment such as `@kept` marks
 * a line for the test to find. */
#include "kit.h"

#include <fcntl.h>
#include <signal.h>
#include <unistd.h>

static CUdeviceptr freed_at_exit;

__attribute__((destructor)) static void free_at_exit(void) {
    if (freed_at_exit) (void)cuMemFree(freed_at_exit);
}

static void leak(void) {
    (void)use_primary(0);
    MUST(cuMemAlloc(&freed_at_exit, MIB));
    for (size_t step = 0; step < 200; step++) {
        CUdeviceptr batch;
        CUdeviceptr kept;
        MUST(cuMemAlloc(&batch, (1 + step % 7) * MIB));
        MUST(cuMemAlloc(&kept, 2 * MIB)); /* @kept */
        MUST(cuMemFree(batch));
    }
}

static void leak_and_reset(void) {
    CUdeviceptr kept;
    (void)use_primary(0);
    MUST(cuMemAlloc(&kept, 3 * MIB)); /* @reset */
    MUST(cuDevicePrimaryCtxReset(0));
}

/* In library.c. */
void library_allocate(size_t bytes, size_t stack_bytes);

/* Its first two calls reach the hook with the same stack pointer. */
static void same_depth(void) {
    (void)use_primary(0);
    for (size_t round = 0; round < 50; round++) {
        library_allocate(1024, 8);                    /* @first */
        library_allocate(2048, 8);                    /* @second */
        library_allocate(4096, 8 + round % 5 * 4096); /* @third */
    }
}

static void many_sites(void) {
    CUdeviceptr block;
    (void)use_primary(0);
    MUST(cuMemAlloc(&block, 1));
    MUST(cuMemAlloc(&block, 2));
    MUST(cuMemAlloc(&block, 3));
    MUST(cuMemAlloc(&block, 4));
    MUST(cuMemAlloc(&block, 5));
    MUST(cuMemAlloc(&block, 6));
    MUST(cuMemAlloc(&block, 7));
    MUST(cuMemAlloc(&block, 8));
    MUST(cuMemAlloc(&block, 9));
    MUST(cuMemAlloc(&block, 10));
}

static void fill(void) {
    size_t available;
    size_t total;
    size_t count = 0;
    (void)use_primary(0);
    MUST(cuMemFree(take(32 * MIB)));
    MUST(cuMemGetInfo(&available, &total));
    for (CUdeviceptr block; cuMemAlloc(&block, total / 8) == CUDA_SUCCESS;) /* @full */
        count++;
    printf("%zu of %zu MiB free, %zu blocks, %zu MiB left\n", available / MIB, total / MIB, count,
           free_bytes() / MIB);
}

/* Takes 1.3 times what is free. Copies from the last blocks must wait for their slow kernels. */
static void overflow(void) {
    enum {
        COUNT = 13
    };
    CUdeviceptr blocks[COUNT];
    size_t available;
    size_t total;
    (void)use_primary(0);
    MUST(cuMemGetInfo(&available, &total));
    size_t bytes = available / 10 / MIB * MIB;
    for (size_t i = 0; i < COUNT; i++)
        MUST(cuMemAlloc(&blocks[i], bytes)); /* @overflow */
    CUfunction kernel = load_stamp();
    for (size_t i = COUNT; i--;) {
        stamp(kernel, NULL, blocks[i], bytes, i + 1, i == COUNT - 1 ? SLOWLY : 0);
        EXPECT(is_stamped(blocks[i], bytes, i + 1));
    }
    for (size_t i = 0; i < COUNT; i++) {
        unsigned type;
        int device;
        MUST(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, blocks[i] + 8));
        MUST(cuPointerGetAttribute(&device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, blocks[i]));
        EXPECT(type == CU_MEMORYTYPE_DEVICE && device == 0);
        EXPECT(is_stamped(blocks[i], bytes, i + 1));
        MUST(cuMemFree(blocks[i]));
    }
}

static void take_what_is_free(void) {
    (void)use_primary(0);
    MUST(cuMemFree(take(free_bytes() / 100 * 99)));
}

static void in_created_context(void) {
    (void)use_created();
    for (int i = 0; i < 3; i++)
        (void)take(MIB);
}

static void status_3(void) {
    leak_and_reset();
    exit(3);
}

static void terminated(void) {
    leak();
    (void)raise(SIGTERM);
}

static void signalled(void) {
    leak();
    (void)raise(SIGUSR1);
    (void)getchar();
}

/* Leaks one more block for each line of its input, beside a worker that has no GPU. */
static void watched(void) {
    CUdeviceptr kept;
    (void)use_primary(0);
    MUST(cuMemAlloc(&kept, 30 * MIB)); /* @weights */
    int ends[2];
    GIVES(pipe(ends), 0);
    if (!fork()) _exit(close(ends[1]) || read(ends[0], &kept, 1));
    do {
        MUST(cuMemAlloc(&kept, 2 * MIB)); /* @watched */
        printf("%d\n", getpid());
        (void)fflush(stdout);
    } while (getchar() == '\n');
}

static void data_in_stderr(void) {
    leak_and_reset();
    (void)close(STDERR_FILENO);
    GIVES(open("data", O_WRONLY | O_CREAT, 0600), STDERR_FILENO);
}

/* ---- Sharing: the handle goes out on standard output, and comes in on standard input ---- */

#define SHARED_BYTES (5 * MIB + 8)

static void share(void) {
    CUipcMemHandle handle;
    CUipcMemHandle again;
    CUdeviceptr own;
    (void)use_primary(0);
    CUdeviceptr before = take(3 * MIB / 2);
    CUdeviceptr block = take(SHARED_BYTES);
    stamp(load_stamp(), NULL, block, SHARED_BYTES, 1, 0);
    MUST(cuCtxSynchronize());
    MUST(cuIpcGetMemHandle(&handle, block));
    MUST(cuIpcGetMemHandle(&again, block + 8));
    GIVES(cuIpcOpenMemHandle(&own, handle, 1), CUDA_ERROR_INVALID_CONTEXT);
    own = take_on(NULL, 8);
    GIVES(cuIpcGetMemHandle(&again, own), CUDA_ERROR_INVALID_VALUE);
    GIVES(write(STDOUT_FILENO, &handle, sizeof handle), sizeof handle);
    if (getchar() == 'w') EXPECT(is_stamped(block, SHARED_BYTES, 2));
    MUST(cuMemFree(before));
    MUST(cuMemFree(block));
    MUST(cuMemFree(own));
}

static void receive(void) {
    CUipcMemHandle handle;
    CUdeviceptr block;
    CUdeviceptr again;
    size_t size;
    (void)use_created();
    GIVES(fread(&handle, sizeof handle, 1, stdin), 1);
    MUST(cuIpcOpenMemHandle(&block, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    MUST(cuIpcOpenMemHandle(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    GIVES(again, block);
    MUST(cuIpcCloseMemHandle(block));
    MUST(cuMemGetAddressRange(&again, &size, block + SHARED_BYTES - 1));
    GIVES(again, block);
    GIVES(size, SHARED_BYTES);
    EXPECT(is_stamped(block, SHARED_BYTES, 1));
    stamp(load_stamp(), new_stream(), block, SHARED_BYTES, 2, SLOWLY);
    GIVES(cuMemFree(block), CUDA_ERROR_INVALID_VALUE);
    MUST(cuIpcCloseMemHandle(block));
    GIVES(cuIpcCloseMemHandle(block), CUDA_ERROR_INVALID_VALUE);
    MUST(cuCtxSynchronize());
}

/* A job that forks a worker after it has used the GPU, and is then to be killed. */
static void forks_a_worker(void) {
    (void)use_primary(0);
    (void)take(1024 * MIB);
    pid_t worker = fork();
    if (worker) printf("%d\n", worker);
    (void)sleep(60);
}

int main(int argc, char **argv) {
    static const struct scenario jobs[] = {
        NAMED(leak),           NAMED(leak_and_reset), NAMED(same_depth),
        NAMED(many_sites),     NAMED(fill),           NAMED(in_created_context),
        NAMED(status_3),       NAMED(terminated),     NAMED(signalled),
        NAMED(data_in_stderr), NAMED(share),          NAMED(receive),
        NAMED(forks_a_worker), NAMED(overflow),       NAMED(take_what_is_free),
        NAMED(watched)};
    return run_scenario(jobs, COUNT_OF(jobs), argc > 1 ? argv[1] : NULL);
}
