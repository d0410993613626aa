/* A stand-in for the few calls of CUDA's driver library that the doctor's probe makes.
 *
 * CUDA_STUB_UUIDS lists each card's UUID as 32 hex digits, in the order in which CUDA counts them.
 * A process that makes a context writes its pid to the file that CUDA_STUB_CONTEXT names.
 * As the real driver does, cuInit names its thread in /proc. It also opens the file that
 * CUDA_STUB_OPENS names, and fails with error 304 if it is denied either.
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static int can_open(const char *path, const char *mode) {
    FILE *file = fopen(path, mode);
    return file && fclose(file) == 0;
}

int cuInit(unsigned flags) {
    const char *path = getenv("CUDA_STUB_OPENS");
    if (!can_open("/proc/thread-self/comm", "w") || (path && !can_open(path, "r"))) return 304;
    return getenv("CUDA_STUB_UUIDS") ? 0 : 100;
}

int cuDeviceGetCount(int *count) {
    *count = 1;
    return 0;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = atoi(getenv("CUDA_VISIBLE_DEVICES"));
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *uuid, int device) {
    const char *digits = getenv("CUDA_STUB_UUIDS") + 32 * device;
    for (int i = 0; i < 16; i++) sscanf(digits + 2 * i, "%2hhx", &uuid[i]);
    return 0;
}

int cuDevicePrimaryCtxRetain(void **context, int device) {
    const char *path = getenv("CUDA_STUB_CONTEXT");
    FILE *file = path ? fopen(path, "w") : NULL;
    if (file) {
        fprintf(file, "%d\n", getpid());
        fclose(file);
    }
    return 0;
}
