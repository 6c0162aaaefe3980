"""Tell the time in a way that shows when the clock has been stepped, as by `date --set` or a first NTP sync.

Times are stored as dates, since people read them. A date is the time of the boot plus the uptime, and a step changes
only the first of these. So whoever keeps dates also keeps the *boot time* that went with them, and moves them all by
the difference once that has changed. Every age, and every order, then stays as it was.
"""

from __future__ import annotations

import time
from functools import cache

from rverify.local.system.pid_namespace import read_file

_SMALLEST_STEP_SECONDS = 0.05  # less than this is the error of reading two clocks
_MAX_SECONDS_FOR_A_READING = 0.01


def uptime() -> float:
    """Return the seconds since the machine booted. They run on during a suspend, and nobody can set them."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - _offset_of_time_namespace()


def boot_time() -> float:
    """Return the date of the boot, by the clock as it is set now."""
    while True:
        before = uptime()
        date = time.time()
        if uptime() - before < _MAX_SECONDS_FOR_A_READING:  # else this process lost its CPU in between
            return date - before


def step_between(earlier_boot_time: float, later_boot_time: float) -> float:
    """Return by how many seconds the clock was set forward between two calls of `boot_time`. It is 0 for no step."""
    step = later_boot_time - earlier_boot_time
    return step if abs(step) >= _SMALLEST_STEP_SECONDS else 0.0


@cache
def _offset_of_time_namespace() -> float:
    """Return how far a container's own uptime is ahead of the machine's."""
    for line in read_file("/proc/self/timens_offsets").splitlines():
        clock, seconds, nanoseconds = line.split()
        if clock == b"boottime":
            return int(seconds) + int(nanoseconds) / 1e9
    return 0.0
