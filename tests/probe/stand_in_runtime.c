/* A stand-in for CUDA's driver API, HIP and Level Zero's loader. One library has all three, under each one's name.
 * It applies each vendor's masks to the devices in the file $STAND_IN_RUNTIME:
 *
 *   device VENDOR PCI PART UUID   in the runtime's order. PART is a tile's number, or -1. UUID is as a mask spells it
 *   needs PATH                    the last device is left out if this file is absent
 *   error CODE                    the runtime does not start
 *   hang | crash | print          when it starts
 *   old                           CUDA gives a MIG instance no UUID, and Level Zero gives no address
 *   full                          no memory can be allocated
 *
 * An MPS daemon is the file $CUDA_MPS_PIPE_DIRECTORY/serves, with the indexes of its cards.
 * Each start is logged in $STAND_IN_RUNTIME.log. An allocation runs `sh $STAND_IN_RUNTIME.hook UUID PID BYTES`.
 */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST = 64, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_DEVICE = 101, NOT_SUPPORTED = 801 };
enum { ZE_UNINITIALIZED = 0x78000001, ZE_UNSUPPORTED_FEATURE = 0x78000003, ZE_INVALID_ARGUMENT = 0x78000004 };

typedef struct { char pci[32], uuid[64]; int part; } Device;
static Device devices[MOST];
static int count, is_old, is_full;

static FILE *open_beside(const char *base, const char *suffix, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s%s", base ? base : "/nonexistent", suffix);
    return fopen(path, mode);
}

static void note(const char *event) {
    FILE *log = open_beside(getenv("STAND_IN_RUNTIME"), ".log", "a");
    fprintf(log, "%s\n", event);
    fclose(log);
}

/* Read the vendor's devices, and return the error to start with. */
static int start(const char *vendor) {
    FILE *file = open_beside(getenv("STAND_IN_RUNTIME"), "", "r");
    char word[16], path[4096];
    int is_listed = 0;
    unsigned error = 0;
    note(vendor);
    count = 0;
    while (fscanf(file, "%15s", word) == 1) {
        Device *next = &devices[count];
        if (!strcmp(word, "hang")) for (;;) pause();
        if (!strcmp(word, "crash")) raise(SIGSEGV);
        if (!strcmp(word, "print")) for (int line = 0; line < 20000; line++) dprintf(1 + line % 2, "[\"noise\"]\n");
        if (!strcmp(word, "error")) fscanf(file, "%u", &error);
        is_old |= !strcmp(word, "old");
        is_full |= !strcmp(word, "full");
        if (!strcmp(word, "device")) {
            fscanf(file, "%15s %31s %d %63s", word, next->pci, &next->part, next->uuid);
            is_listed = !strcmp(word, vendor);
            count += is_listed;
        }
        if (!strcmp(word, "needs") && fscanf(file, "%4095s", path) && is_listed && access(path, F_OK)) count--;
    }
    fclose(file);
    return error;
}

/* Keep the devices that a list of indexes and UUIDs names, in its order. An entry that names none ends the list. */
static void apply(const char *mask) {
    Device kept[MOST];
    int kept_count = 0;
    if (!mask) return;
    for (char *entry = strtok(strdup(mask), ",\n"); entry; entry = strtok(NULL, ",\n")) {
        int index = *entry >= '0' && *entry <= '9' ? atoi(entry) : count;
        for (int other = 0; other < count; other++)
            if (strlen(entry) > 4 && !strncmp(devices[other].uuid, entry, strlen(entry))) index = other;
        if (index >= count) break;
        kept[kept_count++] = devices[index];
    }
    memcpy(devices, kept, sizeof kept);
    count = kept_count;
}

static int allocate(size_t bytes) {
    char command[512];
    if (is_full) return OUT_OF_MEMORY;
    snprintf(command, sizeof command, "sh \"$STAND_IN_RUNTIME.hook\" %s %d %zu", devices[0].uuid, getpid(), bytes);
    system(command);
    return 0;
}

/* CUDA */

int cuInit(unsigned flags) {
    int error = start("nvidia");
    char served[256];
    FILE *daemon = open_beside(getenv("CUDA_MPS_PIPE_DIRECTORY"), "/serves", "r");
    if (daemon) {
        note("mps-client");
        apply(fgets(served, sizeof served, daemon));
    }
    apply(getenv("CUDA_VISIBLE_DEVICES"));
    return error ? error : count ? 0 : NO_DEVICE;
}

int cuDeviceGetCount(int *out) { *out = count; return 0; }
int cuDeviceGet(int *out, int ordinal) { *out = 100 + ordinal; return ordinal < count ? 0 : INVALID_DEVICE; }

int cuDeviceGetPCIBusId(char *out, int size, int handle) {
    unsigned domain, bus, slot;
    sscanf(devices[handle - 100].pci, "%x:%x:%x", &domain, &bus, &slot);
    snprintf(out, size, "%04X:%02X:%02X.0", domain, bus, slot);
    return 0;
}

int cuDeviceGetUuid_v2(unsigned char *out, int handle) {
    const char *text = devices[handle - 100].uuid + strlen("GPU-");
    if (is_old) return NOT_SUPPORTED;
    for (int byte = 0; byte < 16; byte++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &out[byte]);
    }
    return 0;
}

int cuGetErrorName(int error, const char **out) {
    *out = error == 802 ? "CUDA_ERROR_SYSTEM_NOT_READY" : error == NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : NULL;
    return *out ? 0 : 1;
}

int cuDevicePrimaryCtxRetain(void **out, int handle) { note("context"); *out = devices; return 0; }
int cuCtxSetCurrent(void *context) { return context != devices; }
int cuMemAlloc_v2(uint64_t *out, size_t bytes) { *out = 1ULL << 40; return allocate(bytes); }
int cuMemsetD8_v2(uint64_t memory, unsigned char value, size_t bytes) { return memory != 1ULL << 40; }
int cuCtxSynchronize(void) { return 0; }

/* HIP */

int hipInit(unsigned flags) {
    int error = start("amd");
    const char *own = getenv("HIP_VISIBLE_DEVICES");
    apply(getenv("ROCR_VISIBLE_DEVICES"));
    apply(own && *own ? own : getenv("CUDA_VISIBLE_DEVICES"));
    return error ? error : count ? 0 : INVALID_DEVICE;
}

int hipGetDeviceCount(int *out) { *out = count; return count ? 0 : NO_DEVICE; }
int hipDeviceGetPCIBusId(char *out, int size, int device) { snprintf(out, size, "%s", devices[device].pci); return 0; }
int hipDeviceGetUuid(char *out, int device) { strncpy(out, devices[device].uuid + strlen("GPU-"), 16); return 0; }
const char *hipGetErrorName(int error) { return error == NO_DEVICE ? "hipErrorNoDevice" : "hipErrorOutOfMemory"; }
int hipSetDevice(int device) { note("context"); return 0; }
int hipMalloc(void **out, size_t bytes) { *out = devices; return allocate(bytes); }
int hipMemset(void *memory, int value, size_t bytes) { return memory != devices; }
int hipDeviceSynchronize(void) { return 0; }

/* Level Zero */

typedef struct { int stype; void *next; } Header;
typedef struct { Header header; uint32_t type, vendor, device, flags, subdevice; char rest[332]; } Properties;
typedef struct { Header header; uint32_t domain, bus, slot, function; int64_t speed[2]; } Pci;

int zeInit(unsigned flags) {
    int error = start("intel");
    const char *hierarchy = getenv("ZE_FLAT_DEVICE_HIERARCHY"), *mask = getenv("ZE_AFFINITY_MASK");
    if (hierarchy && !strcmp(hierarchy, "COMPOSITE")) {
        int cards = 0;
        for (int index = 0; index < count; index++)
            if (devices[index].part <= 0) devices[cards++] = devices[index];
        count = cards;
    }
    apply(mask && *mask ? mask : NULL);
    return error ? error : count ? 0 : ZE_UNINITIALIZED;
}

int zeDriverGet(uint32_t *number, void **out) {
    if (out) *out = &count;
    *number = 1;
    return 0;
}

int zeDeviceGet(void *driver, uint32_t *number, Device **out) {
    for (int index = 0; out && index < count; index++) out[index] = &devices[index];
    *number = count;
    return driver == &count ? 0 : ZE_INVALID_ARGUMENT;
}

int zeDeviceGetProperties(Device *device, Properties *out) {
    if (out->header.stype != 0x3 || out->header.next) return ZE_INVALID_ARGUMENT;
    *out = (Properties){out->header, strcmp(device->uuid, "npu") ? 1 : 5, 0x8086};
    out->subdevice = device->part > 0 ? device->part : 0;
    return 0;
}

int zeDevicePciGetPropertiesExt(Device *device, Pci *out) {
    if (out->header.stype != 0x10008 || out->header.next) return ZE_INVALID_ARGUMENT;
    sscanf(device->pci, "%x:%x:%x.%x", &out->domain, &out->bus, &out->slot, &out->function);
    return is_old ? ZE_UNSUPPORTED_FEATURE : 0;
}

int zeContextCreate(void *driver, Header *desc, void **out) { note("context"); *out = &is_old; return desc->stype != 0xd; }

int zeMemAllocDevice(void *context, Header *desc, size_t bytes, size_t alignment, Device *device, void **out) {
    *out = devices;
    return context == &is_old && desc->stype == 0x15 && device == devices ? allocate(bytes) : ZE_INVALID_ARGUMENT;
}

int zeContextMakeMemoryResident(void *context, Device *device, void *memory, size_t bytes) { return memory != devices; }
