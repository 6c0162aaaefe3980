/* A libnvidia-ml.so.1 for tests, which the real nvidia-ml-py loads. nvmlInit reads the file $STAND_IN_NVML:
 *
 *   hang | crash | refuse ERROR
 *   gpu PCI MINOR TOTAL USED BUSY ERROR ECC XID RECOVERY MIG UUID NAME
 *       PCI may be `none` and TOTAL 0, for a GPU that does not support those queries
 *   mig GPU_INSTANCE COMPUTE_INSTANCE TOTAL USED UUID NAME     of the last gpu
 *   process PID BYTES                                          of the last gpu or mig
 *   mode COMPUTE_MODE                                          of the last gpu or mig
 *   video ENCODER_BUSY DECODER_BUSY                            of the last gpu
 *   fabric STATE STATUS                                        of the last gpu
 *   link PCI | link switch                                     of the last gpu
 */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long Big;
enum { SUCCESS, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, NOT_LOADED = 9, TIMEOUT };
enum { MOST = 16, RESERVED = 300 << 20 };

typedef struct { unsigned pid; Big memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct Device {
    char pci[32], uuid[96], name[96], links[MOST][32];
    unsigned minor, busy, error, xid, recovery, mig, gpu_instance, compute_instance, listens;
    unsigned compute_mode, fabric_state, fabric_status, encoder_busy, decoder_busy;
    unsigned link_count, process_count, instance_count;
    Big total, used, ecc;
    Process processes[MOST];
    struct Device *instances[MOST];
} Device;
typedef struct { char legacy[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;
typedef struct { unsigned version; Big total, reserved, free, used; } Memory;
typedef struct { char cluster[16]; unsigned status, clique; unsigned char state; } Fabric;
typedef struct { Device *device; Big type, data; } Event;
typedef struct { unsigned id, scope; long long time, latency; unsigned type, status; Big value; } Field;

static Device *cards[MOST];
static unsigned card_count;

int nvmlShutdown(void) { return 0; } /* rverify never calls it, but Ray does */

int nvmlInitWithFlags(unsigned flags) {
    FILE *file = fopen(getenv("STAND_IN_NVML"), "r");
    Device *card = NULL, *last = NULL;
    char word[16];
    int error;
    if (!file) return NOT_LOADED;
    while (fscanf(file, "%15s", word) == 1) {
        if (!strcmp(word, "hang")) for (;;) pause();
        if (!strcmp(word, "crash")) raise(SIGSEGV);
        if (!strcmp(word, "refuse") && fscanf(file, "%d", &error)) return error;
        if (!strcmp(word, "gpu")) {
            Device *d = cards[card_count++] = card = last = calloc(1, sizeof(Device));
            fscanf(file, "%31s %u %llu %llu %u %u %llu %u %u %u %95s %95[^\n]", d->pci, &d->minor, &d->total, &d->used,
                   &d->busy, &d->error, &d->ecc, &d->xid, &d->recovery, &d->mig, d->uuid, d->name);
        } else if (!strcmp(word, "mig")) {
            Device *d = card->instances[card->instance_count++] = last = calloc(1, sizeof(Device));
            fscanf(file, "%u %u %llu %llu %95s %95[^\n]", &d->gpu_instance, &d->compute_instance, &d->total, &d->used,
                   d->uuid, d->name);
        } else if (!strcmp(word, "process")) {
            Process *process = &last->processes[last->process_count++];
            fscanf(file, "%u %llu", &process->pid, &process->memory);
        } else if (!strcmp(word, "mode")) {
            fscanf(file, "%u", &last->compute_mode);
        } else if (!strcmp(word, "fabric")) {
            fscanf(file, "%u %u", &card->fabric_state, &card->fabric_status);
        } else if (!strcmp(word, "video")) {
            fscanf(file, "%u %u", &card->encoder_busy, &card->decoder_busy);
        } else if (!strcmp(word, "link")) {
            fscanf(file, "%31s", card->links[card->link_count++]);
        }
    }
    fclose(file);
    return SUCCESS;
}

static int address(const char *text, Pci *pci) {
    sscanf(text, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    sprintf(pci->bus_id, "%08X:%02X:%02X.0", pci->domain, pci->bus, pci->device);
    return SUCCESS;
}

#define GETTER(name, type, value) int nvmlDeviceGet##name(Device *d, type *out) { *out = value; return SUCCESS; }
GETTER(MinorNumber, unsigned, d->minor)
GETTER(ComputeMode, unsigned, d->compute_mode)
GETTER(MaxMigDeviceCount, unsigned, 7)
GETTER(GpuInstanceId, unsigned, d->gpu_instance)
GETTER(ComputeInstanceId, unsigned, d->compute_instance)

const char *nvmlErrorString(int error) { return "an error"; }
int nvmlSystemGetDriverVersion(char *out, unsigned size) { strcpy(out, "570.0"); return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = card_count; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device **out) { *out = cards[index]; return cards[index]->error; }
int nvmlDeviceGetPciInfo_v3(Device *d, Pci *out) { return strcmp(d->pci, "none") ? address(d->pci, out) : NOT_SUPPORTED; }
int nvmlDeviceGetName(Device *d, char *out, unsigned size) { strcpy(out, d->name); return SUCCESS; }
int nvmlDeviceGetUUID(Device *d, char *out, unsigned size) { strcpy(out, d->uuid); return SUCCESS; }
int nvmlDeviceGetMigMode(Device *d, unsigned *now, unsigned *next) { *now = *next = d->mig; return SUCCESS; }

int nvmlDeviceGetMigDeviceHandleByIndex(Device *d, unsigned index, Device **out) {
    return (*out = d->instances[index]) ? SUCCESS : NOT_FOUND;
}

int nvmlDeviceGetMemoryInfo_v2(Device *d, Memory *out) {
    if (!d->total) return NOT_SUPPORTED;
    *out = (Memory){out->version, d->total, RESERVED, d->total - d->used - RESERVED, d->used};
    return SUCCESS;
}

int nvmlDeviceGetUtilizationRates(Device *d, unsigned *out) {
    out[0] = out[1] = d->busy;
    return d->pci[0] ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetEncoderUtilization(Device *d, unsigned *out, unsigned *period) { *out = d->encoder_busy; return SUCCESS; }
int nvmlDeviceGetDecoderUtilization(Device *d, unsigned *out, unsigned *period) { *out = d->decoder_busy; return SUCCESS; }

/* Every card has had errors in its life. Only those since its last reset count. */
int nvmlDeviceGetTotalEccErrors(Device *d, int uncorrected, int lifelong, Big *out) {
    *out = uncorrected && !lifelong ? d->ecc : 12;
    return SUCCESS;
}

/* The state is one byte, and the padding behind it may hold anything. */
int nvmlDeviceGetGpuFabricInfo(Device *d, Fabric *out) {
    memset(out, 0x5a, sizeof(Fabric));
    out->state = d->fabric_state;
    out->status = d->fabric_status;
    return d->fabric_state ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetFieldValues(Device *d, int count, Field *out) {
    out->value = d->recovery;
    return SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(Device *d, unsigned *count, Process *out) {
    unsigned room = *count;
    *count = d->process_count;
    if (room < *count) return INSUFFICIENT_SIZE;
    if (out) memcpy(out, d->processes, *count * sizeof(Process));
    return SUCCESS;
}

int nvmlDeviceGetNvLinkState(Device *d, unsigned link, unsigned *out) {
    *out = 1;
    return link < d->link_count ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetNvLinkRemoteDeviceType(Device *d, unsigned link, unsigned *out) {
    *out = strcmp(d->links[link], "switch") ? 0 : 2;
    return SUCCESS;
}

int nvmlDeviceGetNvLinkRemotePciInfo_v2(Device *d, unsigned link, Pci *out) { return address(d->links[link], out); }
int nvmlEventSetCreate(void **out) { *out = cards; return SUCCESS; }
int nvmlDeviceRegisterEvents(Device *d, Big types, void *set) { d->listens = 1; return SUCCESS; }

int nvmlEventSetWait_v2(void *set, Event *out, unsigned milliseconds) {
    for (unsigned index = 0; index < card_count; index++) {
        if (cards[index]->listens && cards[index]->xid) {
            *out = (Event){cards[index], 8, cards[index]->xid};
            cards[index]->xid = 0;
            return SUCCESS;
        }
    }
    return TIMEOUT;
}
