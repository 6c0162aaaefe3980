/* Step the date of the processes that preload this, by the seconds in the file that CLOCK_STEP_FILE names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

int clock_gettime(clockid_t clock, struct timespec *time)
{
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
    FILE *file = clock == CLOCK_REALTIME ? fopen(getenv("CLOCK_STEP_FILE"), "r") : NULL;
    long step = 0;

    if (file) {
        if (fscanf(file, "%ld", &step) == 1)
            time->tv_sec += step;
        fclose(file);
    }
    return result;
}
