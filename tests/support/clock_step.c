// Preloaded into a program, this sets its wall clock two hours ahead once the file that the
// variable CLOCK_STEP names exists. The monotonic clock is left alone, as in a real step.

#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    if (clock == CLOCK_REALTIME && access(getenv("CLOCK_STEP"), F_OK) == 0) {
        time->tv_sec += 2 * 3600;
    }
    return result;
}
