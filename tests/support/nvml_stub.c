/* A stand-in for libnvidia-ml.so.1, for the real nvidia-ml-py binding to load.
 *
 * Every answer is read at the call from a file under $NVML_STUB, so a test can change it while
 * a host runs. A device is a folder named for its handle: 1 + its index, or for a MIG slice
 * 100 * its card's handle + its position. A query whose file is missing is unsupported.
 */
#include <stdio.h>
#include <stdlib.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7, GPU_IS_LOST = 15 };
typedef unsigned long long u64;
typedef size_t device;
typedef struct { u64 total, free, used; } memory_v1;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } process;
typedef struct { unsigned pid; u64 at_us; unsigned sm, memory, encoder, decoder; } load;

static FILE *open_field(device handle, const char *field) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%zu/%s", getenv("NVML_STUB"), handle, field);
    return fopen(path, "r");
}

static int has(device handle, const char *field) {
    FILE *file = open_field(handle, field);
    return file && !fclose(file);
}

static int text(device handle, const char *field, char *out, unsigned size) {
    if (has(handle, "lost")) return GPU_IS_LOST;
    FILE *file = open_field(handle, field);
    if (!file) return NOT_SUPPORTED;
    out[fread(out, 1, size - 1, file)] = 0;
    fclose(file);
    return SUCCESS;
}

static int number(device handle, const char *field, unsigned *out) {
    char digits[32];
    int status = text(handle, field, digits, sizeof digits);
    if (status == SUCCESS) *out = atoi(digits);
    return status;
}

static int memory(device handle, const char *field, u64 *total, u64 *used) {
    char line[64];
    int status = text(handle, field, line, sizeof line);
    if (status == SUCCESS) sscanf(line, "%llu %llu", total, used);
    return status;
}

static int processes(device handle, const char *field, unsigned *count, process *out) {
    char lines[1024];
    int status = text(handle, field, lines, sizeof lines), length;
    if (status != SUCCESS) return status;
    unsigned room = *count;
    process each = {0};
    *count = 0;
    for (char *at = lines; sscanf(at, "%u %llu%n", &each.pid, &each.used, &length) == 2; at += length)
        if ((*count)++ < room) out[*count - 1] = each;
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    unsigned error = SUCCESS;
    number(0, "init_error", &error);
    return error;
}
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12040, SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(int status) { return "an error of the stub"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return number(0, "count", count); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *handle) {
    *handle = index + 1;
    return has(*handle, "lost") ? GPU_IS_LOST : SUCCESS;
}
int nvmlDeviceGetUUID(device handle, char *out, unsigned size) { return text(handle, "uuid", out, size); }
int nvmlDeviceGetName(device handle, char *out, unsigned size) { return text(handle, "name", out, size); }
int nvmlDeviceGetMemoryInfo(device handle, memory_v1 *out) {
    return memory(handle, "memory", &out->total, &out->used);
}
int nvmlDeviceGetMemoryInfo_v2(device handle, memory_v2 *out) {
    return memory(handle, "memory_v2", &out->total, &out->used);
}
int nvmlDeviceGetUtilizationRates(device handle, unsigned *rates) {
    return number(handle, "utilization", rates);
}
int nvmlDeviceGetMigMode(device handle, unsigned *current, unsigned *pending) {
    return number(handle, "mig", current);
}
int nvmlDeviceGetMaxMigDeviceCount(device handle, unsigned *count) { return *count = 7, SUCCESS; }
int nvmlDeviceGetMigDeviceHandleByIndex(device handle, unsigned position, device *slice) {
    *slice = 100 * handle + position;
    return has(*slice, "uuid") ? SUCCESS : NOT_FOUND;
}
int nvmlDeviceGetComputeRunningProcesses_v3(device handle, unsigned *count, process *out) {
    return processes(handle, "compute", count, out);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(device handle, unsigned *count, process *out) {
    return processes(handle, "graphics", count, out);
}
int nvmlDeviceGetProcessUtilization(device handle, load *out, unsigned *count, u64 since_us) {
    process listed[32];
    unsigned room = out ? *count : 0;
    *count = 32;
    int status = processes(handle, "loads", count, listed);
    if (status != SUCCESS || !*count) return status ? status : NOT_FOUND;
    for (unsigned at = 0; at < *count && at < room; at++)
        out[at] = (load){listed[at].pid, since_us + 1, listed[at].used};
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}
