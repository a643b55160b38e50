/* Stands for Python: it has the driver loaded and in use before it loads kintsu for a framework. */
#include "interface/framework.h"
#include "kit.h"

#include <dlfcn.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#define FROM_KINTSU(name) ((__typeof__(&(name)))(uintptr_t)dlsym(kintsu, #name))

typedef CUresult (*range_function)(CUdeviceptr *, size_t *, CUdeviceptr);

static void *kintsu;
static bool has_hooks;

/* As a runtime keeps them. */
static volatile range_function by_name, by_symbol;

static range_function look_up_by_name(void) {
    void *found;
    MUST(cuGetProcAddress("cuMemGetAddressRange", &found, 12000, 0, NULL));
    return (range_function)(uintptr_t)found;
}

static range_function look_up_by_symbol(void) {
    void *driver = dlopen("libcuda.so.1", RTLD_NOW);
    return (range_function)(uintptr_t)dlsym(driver, "cuMemGetAddressRange_v2");
}

static void install(void) {
    (void)use_primary(0);
    by_name = look_up_by_name();
    by_symbol = look_up_by_symbol();
    kintsu = dlopen(NULL, RTLD_NOW);
    if (!FROM_KINTSU(kintsu_version)) kintsu = dlopen(KINTSU_LIBRARY, RTLD_NOW);
    has_hooks = FROM_KINTSU(kintsu_framework_meet_neighbours)();
}

static CUdeviceptr tensor(size_t size, uint64_t pool) {
    void *block;
    MUST(FROM_KINTSU(kintsu_framework_allocate)(&block, size, &(kintsu_device_stream){0},
                                                (kintsu_pool_name){0, pool}));
    return (uintptr_t)block;
}

static void drop(CUdeviceptr block) {
    MUST(FROM_KINTSU(kintsu_framework_free)((void *)(uintptr_t)block));
}

static uint64_t attribute(CUpointer_attribute which, CUdeviceptr addr) {
    uint64_t value = 0;
    MUST(cuPointerGetAttribute(&value, which, addr));
    return value;
}

static void answers(void) {
    install();
    EXPECT(has_hooks && !getenv("NCCL_GRAPH_REGISTER"));
    (void)tensor(3 * MIB + 512, 0);
    CUdeviceptr block = tensor(9 * MIB, 0);
    range_function ways[] = {cuMemGetAddressRange, by_name, by_symbol, look_up_by_name(),
                             look_up_by_symbol()};
    for (size_t i = 0; i < COUNT_OF(ways); i++) {
        CUdeviceptr base;
        size_t size;
        MUST(ways[i](&base, &size, block + 5 * MIB));
        EXPECT(base == block && size == 9 * MIB);
    }
    GIVES(attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, block + 1), block);
    GIVES(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, block + 8 * MIB),
          attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, block));
    GIVES(attribute(CU_POINTER_ATTRIBUTE_CONTEXT, block), use_primary(0));
    GIVES(attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, block), 1);
    GIVES(cuMemRetainAllocationHandle(&(CUmemGenericAllocationHandle){0}, (void *)(uintptr_t)block),
          CUDA_ERROR_INVALID_VALUE);
    MUST(cuPointerSetAttribute(&(unsigned){1}, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, block));
}

static void cuda_keeps_its_allocator(void) {
    install();
    (void)tensor(8 * MIB, 0);
    CUdeviceptr block = take(MIB);
    kintsu_range range = {.struct_size = sizeof range};
    GIVES(FROM_KINTSU(kintsu_lookup)((void *)(uintptr_t)block, &range), KINTSU_ERR_POINTER);
    MUST(cuMemFree(block));
    size_t available;
    size_t total;
    MUST(cuMemGetInfo(&available, &total));
    printf("%zu of %zu MiB\n", available / MIB, total / MIB);
}

static void environment(void) {
    static const char *const names[] = {"NCCL_GRAPH_REGISTER", "UCX_MEMTYPE_CACHE",
                                        "TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"};
    install();
    for (size_t i = 0; i < COUNT_OF(names); i++)
        printf("%s ", getenv(names[i]) ? getenv(names[i]) : "-");
}

/* ---- Sharing. The peer is this program, with the hooks standing by. ---- */

struct order {
    CUipcMemHandle handle;
    size_t offset, size;
};

/* Stamps the buffer once it has been told to go on, and then waits to be killed. */
static void peer(void) {
    struct order order;
    CUdeviceptr base;
    (void)use_primary(0);
    GIVES(read(STDIN_FILENO, &order, sizeof order), sizeof order);
    MUST(cuIpcOpenMemHandle(&base, order.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    (void)raise(SIGSTOP);
    stamp(load_stamp(), NULL, base + order.offset, order.size, 7, 0);
    MUST(cuCtxSynchronize());
    (void)raise(SIGSTOP);
}

static void await_stop(pid_t child) {
    int status;
    GIVES(waitpid(child, &status, WUNTRACED), child);
    EXPECT(WIFSTOPPED(status));
}

static pid_t open_in_peer(CUdeviceptr base, CUdeviceptr block, size_t size) {
    struct order order = {.offset = block - base, .size = size};
    int ends[2];
    MUST(cuIpcGetMemHandle(&order.handle, base));
    GIVES(pipe(ends), 0);
    GIVES(write(ends[1], &order, sizeof order), sizeof order);
    pid_t child = fork();
    if (!child) {
        char *const variables[] = {"LD_PRELOAD=" KINTSU_PRELOAD, "KINTSU_PRELOAD_STANDBY=1"};
        for (size_t i = 0; i < COUNT_OF(variables); i++)
            (void)putenv(variables[i]);
        (void)dup2(ends[0], STDIN_FILENO);
        _exit(execl("/proc/self/exe", "framework", "peer", NULL));
    }
    await_stop(child);
    return child;
}

static void let_peer_stamp(pid_t child) {
    GIVES(kill(child, SIGCONT), 0);
    await_stop(child);
}

static void end_peer(pid_t child) {
    GIVES(kill(child, SIGKILL), 0);
    GIVES(waitpid(child, NULL, 0), child);
}

static CUdeviceptr start_of(CUdeviceptr addr) {
    return attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, addr);
}

static void expect_peer_reaches(CUdeviceptr base, CUdeviceptr block, size_t size) {
    pid_t child = open_in_peer(base, block, size);
    let_peer_stamp(child);
    end_peer(child);
    EXPECT(is_stamped(block, size, 7));
}

static void peer_reaches_a_graphs_temporary(void) {
    install();
    (void)tensor(1024, 1);
    CUdeviceptr temporary = tensor(8 * MIB, 1);
    drop(temporary);
    expect_peer_reaches(start_of(temporary), temporary, 8 * MIB);
}

/* PyTorch's allocator gives up nothing for another library, and its graphs may rely on that. */
static void hopeless_request_leaves_freed_tensors_mapped(void) {
    install();
    CUdeviceptr freed = tensor(8 * MIB, 0);
    drop(freed);
    GIVES(cuMemAlloc(&(CUdeviceptr){0}, MIB * MIB), CUDA_ERROR_OUT_OF_MEMORY);
    GIVES(start_of(freed), freed);
}

/* Only under `kintsu run`. */
static void request_that_can_fit_gets_freed_tensors(void) {
    install();
    size_t most = free_bytes() / 4 * 3;
    drop(tensor(most, 0));
    (void)take(most);
}

/* Only under `kintsu run`. */
static void killed_peer_gives_the_block_back(void) {
    (void)use_primary(0);
    CUfunction kernel = load_stamp();
    CUdeviceptr block = take(8 * MIB);
    pid_t child = open_in_peer(block, block, 8 * MIB);
    MUST(cuMemFree(block));
    CUdeviceptr next = take(8 * MIB);
    stamp(kernel, NULL, next, 8 * MIB, 1, 0);
    MUST(cuCtxSynchronize());
    let_peer_stamp(child);
    end_peer(child);
    EXPECT(is_stamped(next, 8 * MIB, 1));
    for (int ms = 0; ms < 20000 && (next = take(8 * MIB)) != block; ms++) {
        MUST(cuMemFree(next));
        (void)usleep(1000);
    }
    GIVES(next, block);
}

static const char script_line[] = "train.py:7 in step";

static void locate_line(const void **site, const void **stack) {
    *site = script_line;
    *stack = NULL;
}

static const char *describe_line(const void *site) {
    return site == script_line ? script_line : NULL;
}

/* Only under `kintsu run`, with a limit of 64 MiB and --spill. */
static void both_spill(void) {
    static const kintsu_site_source lines = {locate_line, describe_line, NULL};
    install();
    FROM_KINTSU(kintsu_framework_set_site_source)(&lines);
    (void)tensor(64 * MIB, 0);
    (void)tensor(8 * MIB, 0);
    MUST(cuMemFree(take(4 * MIB)));
}

int main(int argc, char **argv) {
    static const struct scenario scenarios[] = {NAMED(answers),
                                                NAMED(cuda_keeps_its_allocator),
                                                NAMED(environment),
                                                NAMED(both_spill),
                                                NAMED(peer),
                                                NAMED(peer_reaches_a_graphs_temporary),
                                                NAMED(hopeless_request_leaves_freed_tensors_mapped),
                                                NAMED(request_that_can_fit_gets_freed_tensors),
                                                NAMED(killed_peer_gives_the_block_back)};
    return run_scenario(scenarios, COUNT_OF(scenarios), argc > 1 ? argv[1] : NULL);
}
