"""The scheduler, under the name by which Flux finds it: flux module load sched-rverify."""

import os
import runpy
from typing import Any


def mod_main(handle: Any, *arguments: str) -> None:
    runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "bootstrap.py"))
    from rverify.plugins.fluxcore.sched.module import SchedulerModule

    SchedulerModule(handle, *arguments).run()
