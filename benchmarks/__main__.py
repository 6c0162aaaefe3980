"""python -m benchmarks [NAME...]"""

from __future__ import annotations

import os
import platform
import sys

from benchmarks import (
    allocator,
    drivers,
    flux_lists,
    flux_load,
    flux_speed,
    job_shapes,
    links,
    locality,
    nesting,
    one_box,
    packing,
    philly,
    pipeline,
    queueing,
    records,
    scaling,
    slurm_tasks,
    startup,
    usage,
    users,
    watching,
)

SUITES = {
    "startup": startup.run,
    "drivers": drivers.run,
    "watching": watching.run,
    "allocator": allocator.run,
    "queue": queueing.run,
    "shapes": job_shapes.run,
    "usage": usage.run,
    "scaling": scaling.run,
    "pipeline": pipeline.run,
    "dense": allocator.run_dense,
    "packing": packing.run,
    "links": links.run,
    "philly": philly.run,
    "users": users.run,
    "each": one_box.run,
    "each-parallel": one_box.run_against_parallel,
    "records": records.run,
    "flux": flux_speed.run,
    "flux-lists": flux_lists.run,
    "flux-reports": flux_load.run_reports,
    "flux-memory": flux_load.run_memory,
    "locality": locality.run,
    "slurm-tasks": slurm_tasks.run,
    "nesting": nesting.run,
    "live-nesting": nesting.run_live,
}

names = sys.argv[1:] or list(SUITES)
if set(names) - set(SUITES):
    sys.exit(f"choose from: {' '.join(SUITES)}")
print(f"Python {platform.python_version()}, {os.cpu_count()} CPUs")
for name in names:
    print(f"\n## {name}\n", flush=True)
    SUITES[name]()
