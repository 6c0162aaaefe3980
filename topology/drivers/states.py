"""What a driver can find a GPU to be. A hidden GPU is behind a device cgroup, so nothing is known of its health."""

GPU_STATES = OK, HIDDEN, LOST, UNHEALTHY = "ok", "hidden", "lost", "unhealthy"
FAULT_CODES = {LOST: "gpu-lost", UNHEALTHY: "gpu-unhealthy"}
