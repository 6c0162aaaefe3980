/* A stand-in for librocm_smi64.so, from which a real slurmstepd gathers gres/gpuutil and gres/gpumem.
 *
 * It lists no device. A process that was started with GPU_USE=PERCENT:MIB is reported to use that much.
 */
#include <stdint.h>
#include <stdio.h>

enum { SUCCESS = 0, NOT_FOUND = 10 };
struct version { uint32_t major, minor, patch; const char *build; };
struct process { uint32_t pid, pasid; uint64_t vram, sdma; uint32_t occupancy; };

int rsmi_init(uint64_t flags) { return SUCCESS; }
int rsmi_shut_down(void) { return SUCCESS; }
int rsmi_status_string(int status, const char **text) { *text = "stand-in"; return SUCCESS; }
int rsmi_version_get(struct version *version) { *version = (struct version){7, 0, 0, "stand-in"}; return SUCCESS; }
int rsmi_version_str_get(int component, char *text, uint32_t size) { text[0] = 0; return SUCCESS; }
int rsmi_num_monitor_devices(uint32_t *count) { *count = 0; return SUCCESS; }

int rsmi_compute_process_info_by_pid_get(uint32_t pid, struct process *process)
{
    char path[64], *entry = NULL;
    size_t size = 0;
    unsigned percent, mib;
    int status = NOT_FOUND;
    snprintf(path, sizeof path, "/proc/%u/environ", pid);
    FILE *file = fopen(path, "r");
    if (!file)
        return status;
    while (getdelim(&entry, &size, 0, file) > 0) {
        if (sscanf(entry, "GPU_USE=%u:%u", &percent, &mib) == 2) {
            *process = (struct process){pid, 0, (uint64_t)mib << 20, 0, percent};
            status = SUCCESS;
        }
    }
    fclose(file);
    return status;
}
