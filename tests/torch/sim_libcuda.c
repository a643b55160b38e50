/* Stands in for libcuda.so.1 beside sim_runtime.c. PyTorch asks it only whether there is a context.
 */
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    (void)device;
    *flags = 0;
    *active = 1;
    return 0;
}
