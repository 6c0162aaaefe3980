"""The states in which a driver can find a GPU."""

from __future__ import annotations

OK = "ok"
HIDDEN = "hidden"  # behind a device cgroup, so nothing is known of its health
LOST = "lost"  # on the bus or on record, but the driver cannot reach it
UNHEALTHY = "unhealthy"  # reachable, but no program can use it, or it has had an error that needs a reset
GPU_STATES = (OK, HIDDEN, LOST, UNHEALTHY)

FAULT_CODES = {LOST: "gpu-lost", UNHEALTHY: "gpu-unhealthy"}  # the finding for each state in which no job may start

OFF_THE_BUS = "it no longer answers on the bus"  # the problem of a lost card that its driver still lists
NO_DRIVER = "it is on the bus, and no driver has taken it"
FOR_A_GUEST = "it is a virtual function, for a virtual machine"  # why a card is not counted
# These two start the problems of cards that cannot be used, although nothing in them has failed.
PROHIBITED = "its compute mode is Prohibited"
JOINING_FABRIC = "it has not joined its NVLink fabric"

# These start a `DriverReport.failure` that is the driver's own. Any other, such as a crash, may be the caller's.
NO_ANSWER = "did not answer"
REFUSED = "refused to start"
VERSION_MISMATCH = f"{REFUSED}: there is a version mismatch between its library and its kernel module"

_CURE = ". To fix that, "


def with_cure(problem: str, cure: str) -> str:
    """Return a GPU's problem followed by what to do about it, so that every message that names the one has both."""
    return f"{problem}{_CURE}{cure}"


def has_cure(problem: str | None) -> bool:
    """Return whether a problem says what to do about it."""
    return _CURE in (problem or "")
