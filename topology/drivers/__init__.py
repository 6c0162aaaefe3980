"""What the GPU drivers know and hwloc does not: one file for each vendor, each with `ask() -> Answer | None`."""
