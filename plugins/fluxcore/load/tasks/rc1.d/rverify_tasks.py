"""What every broker does at start: restrict its topology, and verify its allocation."""

import os
import runpy
from typing import Any

from flux.modprobe import task


def _startup(context: Any) -> Any:
    if context.get("rverify") is None:
        runpy.run_path(os.path.join(os.path.dirname(__file__), "..", "..", "bootstrap.py"))
        from rverify.plugins.fluxcore.broker.startup import Startup

        context.set("rverify", Startup(context))
    return context.get("rverify")


# The first of these needs nothing, so its imports and its work overlap with Flux's own start.
@task("rverify-prepare", needs=["resource"])
def prepare(context: Any) -> None:
    _startup(context).prepare()


@task("rverify-restrict", after=["rverify-prepare", "kvs", "fake-resources"], before=["resource"], needs=["resource"])
def restrict(context: Any) -> None:
    _startup(context).restrict()


# R can be replaced only until a scheduler has asked for it. Fluxion asks without waiting for the job manager.
@task("rverify-verify", after=["resource"], before=["job-manager", "sched-fluxion-resource"], needs=["resource"])
def verify(context: Any) -> None:
    _startup(context).verify()


def setup(context: Any) -> None:
    """modprobe refuses a name that it does not know, and Fluxion is optional."""
    for ours in (restrict, verify):
        ours.before = list(filter(context.modprobe.has_task, ours.before))
        ours.after = list(filter(context.modprobe.has_task, ours.after))
