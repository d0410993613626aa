/* A stand-in for libnvidia-ml.so.1, for the real nvidia-ml-py binding to load.
 *
 * Every answer is read at the call from a file under $NVML_STUB, so a test can change it while
 * a host runs. A device is a folder named for its handle: 1 + its index, or for a MIG slice
 * 100 * its card's handle + its position. Folder 0 is the driver. A query whose file is missing
 * is unsupported. These files make queries fail:
 *
 *   FIELD.error  the code that the query of that field returns; the field `handle` opens a device
 *   error        the code that every query of the device returns, once it is open
 *   lost         every query returns GPU_IS_LOST, and so does opening the device
 *   hang         every query of the device, or of any device, blocks until the file is removed
 *   crash        every query of the device kills its process
 */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7,
    GPU_IS_LOST = 15
};
enum { CLOCK_MEM = 2 };
typedef unsigned long long u64;
typedef size_t device;
typedef struct { u64 total, free, used; } memory_v1;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } process;
typedef struct { unsigned pid; u64 at_us; unsigned sm, memory, encoder, decoder; } load;
typedef struct { char old_id[16]; unsigned domain, bus, device, id, subsystem; char new_id[32]; } pci;

static int opened; /* NVML counts its initializations, and its cards at the first of them. */
static unsigned cards;

static FILE *open_field(device handle, const char *field) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%zu/%s", getenv("NVML_STUB"), handle, field);
    return fopen(path, "r");
}

static int has(device handle, const char *field) {
    FILE *file = open_field(handle, field);
    return file && !fclose(file);
}

static int code_in(device handle, const char *name) {
    int code = SUCCESS;
    FILE *file = open_field(handle, name);
    if (file && fscanf(file, "%d", &code) != 1) code = SUCCESS;
    if (file) fclose(file);
    return code;
}

static int failure(device handle, const char *field) {
    char name[64];
    while (has(0, "hang") || has(handle, "hang")) usleep(10000);
    if (has(handle, "crash")) _exit(139);
    if (handle && !opened) return UNINITIALIZED;
    if (has(handle, "lost")) return GPU_IS_LOST;
    snprintf(name, sizeof name, "%s.error", field);
    return code_in(handle, name);
}

static int text(device handle, const char *field, char *out, unsigned size) {
    int status = failure(handle, field);
    if (status || (status = code_in(handle, "error"))) return status;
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

static int memory(device handle, const char *field, u64 *total, u64 *used, u64 *reserved) {
    char line[96];
    int status = text(handle, field, line, sizeof line);
    if (status == SUCCESS) sscanf(line, "%llu %llu %llu", total, used, reserved);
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
    if (error == SUCCESS && !opened++) number(0, "count", &cards);
    return error;
}
int nvmlInit(void) { return nvmlInitWithFlags(0); } /* torch counts its cards through this. */
int nvmlSystemGetCudaDriverVersion(int *version) { return *version = 12040, SUCCESS; }
int nvmlShutdown(void) { return opened ? (opened--, SUCCESS) : UNINITIALIZED; }
const char *nvmlErrorString(int status) { return "an error of the stub"; }
int nvmlDeviceGetCount_v2(unsigned *count) { return *count = cards, opened ? SUCCESS : UNINITIALIZED; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *handle) {
    *handle = index + 1;
    return failure(*handle, "handle");
}
int nvmlDeviceGetUUID(device handle, char *out, unsigned size) { return text(handle, "uuid", out, size); }
int nvmlDeviceGetName(device handle, char *out, unsigned size) { return text(handle, "name", out, size); }
int nvmlDeviceGetMemoryInfo(device handle, memory_v1 *out) {
    u64 reserved = 0;
    int status = memory(handle, "memory", &out->total, &out->used, &reserved);
    out->used += reserved; /* The first version counts the driver's memory as used. */
    out->free = out->total - out->used;
    return status;
}
int nvmlDeviceGetMemoryInfo_v2(device handle, memory_v2 *out) {
    int status = memory(handle, "memory_v2", &out->total, &out->used, &out->reserved);
    out->free = out->total - out->reserved - out->used;
    return status;
}
int nvmlDeviceGetComputeMode(device handle, unsigned *mode) {
    return number(handle, "compute_mode", mode);
}
int nvmlDeviceGetPciInfo_v3(device handle, pci *out) { return number(handle, "pci_bus", &out->bus); }
int nvmlDeviceGetDriverModel(device handle, unsigned *current, unsigned *pending) {
    return number(handle, "driver_model", current);
}
int nvmlDeviceGetDriverModel_v2(device handle, unsigned *current, unsigned *pending) {
    return nvmlDeviceGetDriverModel(handle, current, pending);
}
int nvmlDeviceGetUtilizationRates(device handle, unsigned *rates) {
    return number(handle, "utilization", rates);
}
int nvmlDeviceGetNumGpuCores(device handle, unsigned *cores) { return number(handle, "cores", cores); }
int nvmlDeviceGetMemoryBusWidth(device handle, unsigned *bits) { return number(handle, "bus_bits", bits); }
int nvmlDeviceGetMaxClockInfo(device handle, unsigned clock, unsigned *mhz) {
    return number(handle, clock == CLOCK_MEM ? "memory_mhz" : "clock_mhz", mhz);
}
int nvmlDeviceGetCudaComputeCapability(device handle, unsigned *major, unsigned *minor) {
    int status = number(handle, "major", major);
    return status ? status : number(handle, "minor", minor);
}
int nvmlDeviceGetAttributes_v2(device handle, unsigned *attributes) {
    return number(handle, "multiprocessors", attributes); /* That is the first field. */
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
