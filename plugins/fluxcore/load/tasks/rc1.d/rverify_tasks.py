"""The tasks that every broker runs at start: restrict its topology, verify its rank, and protect drained GPUs.

`flux modprobe` finds this file in rc1.d under FLUX_MODPROBE_PATH_APPEND. It calls `setup` first, and then runs the
tasks among its own, in the order that `after` and `before` give. The work is in broker/startup.py.

An exception in a task would stop the instance, so each is logged instead. This file does that itself, since the
exception may be that rverify cannot be imported.
"""

import os
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flux.modprobe import task

LOAD_DIR = os.path.abspath(os.path.join(os.path.dirname(__file__), "..", ".."))
SCHEDULER = "sched-rverify"
UNPROTECTED = "a job may get a GPU that is out of service"


@contextmanager
def _log_errors(consequence: str) -> Iterator[None]:
    """Log any exception of the block, with its consequence for the user, and go on after the block."""
    try:
        yield
    except Exception as error:
        print(f"rverify: {consequence}: {type(error).__name__}: {error}", file=sys.stderr)


@task("rverify-prepare", before=["sdexec-mapper"], needs=["resource"])
def prepare(context: Any) -> None:
    """Import rverify, and find the broker's resources. This waits for no task, so it overlaps with Flux's own start."""
    with _log_errors("this broker runs without the plugins"):
        runpy.run_path(os.path.join(LOAD_DIR, "bootstrap.py"))
        from rverify.plugins.fluxcore.broker.startup import Startup

        startup = Startup(context)
        context.set("rverify", startup)  # for the next two tasks
        startup.prepare()


@task("rverify-restrict", after=["rverify-prepare", "kvs", "fake-resources"], before=["resource"], needs=["resource"])
def restrict(context: Any) -> None:
    """Make Flux's resource module take the restricted topology."""
    with _log_errors("the topology is left as Flux restricts it"):
        startup = context.get("rverify")
        if startup:
            startup.restrict()


@task("rverify-verify", after=["resource"], before=["job-manager", "sched-fluxion-resource"], needs=["resource"])
def verify(context: Any) -> None:
    """Correct R, install the shell plugin and verify the rank.

    R can be replaced only until a scheduler has asked for it. Fluxion asks without waiting for the job manager.
    """
    with _log_errors("this rank was not verified"):
        startup = context.get("rverify")
        if startup:
            startup.verify()


@task("rverify-takeover", ranks="0", after=["rverify-verify", "job-manager"], needs=["resource", "job-manager"])
def takeover(context: Any) -> None:
    """Drain the nodes that have a GPU that is out of service or shared, unless sched-rverify is about to load."""
    with _log_errors(UNPROTECTED):
        if not context.get("rverify-is-scheduler", False):
            from rverify.plugins.fluxcore.broker.takeover import drain_at_start

            drain_at_start(context.handle)


@task("rverify-drains", ranks="0", after=["rverify-takeover"], needs=["resource", "job-manager"])
def drains(context: Any) -> None:
    """Start the drain service, unless sched-rverify has loaded."""
    with _log_errors(UNPROTECTED):
        from rverify.plugins.fluxcore.broker.takeover import start_drain_service

        start_drain_service(context.handle)


@task("rverify-shutdown", ranks="0", after=["rverify-prepare", "push-cleanup"], needs=["job-manager"])
def shutdown(context: Any) -> None:
    """Have the jobs that a shutdown ends marked, ahead of Flux's own clean-up."""
    with _log_errors("jobs that a shutdown ends will be listed as cancelled"):
        keeps_its_jobs = context.attr_get("statedir-cleanup") == "0"
        if keeps_its_jobs and "FLUX_DISABLE_JOB_CLEANUP" not in os.environ:
            from rverify.plugins.fluxcore.queue.shutdown import mark_jobs_at_shutdown

            mark_jobs_at_shutdown(context.handle)


def setup(context: Any) -> None:
    """Fit the tasks to the modules that this Flux has. modprobe calls this before it runs any task."""
    modprobe = context.modprobe
    # modprobe refuses a name that it does not know, and Fluxion is optional.
    for our_task in (prepare, restrict, verify, shutdown):
        our_task.before = [name for name in our_task.before if modprobe.has_task(name)]
        our_task.after = [name for name in our_task.after if modprobe.has_task(name)]

    with _log_errors("the scheduler may start before drained GPUs are protected"):
        if modprobe.has_task("sched"):
            chosen_scheduler = modprobe.get_task("sched").name
            takeover.before = [chosen_scheduler]
            drains.after = [*drains.after, chosen_scheduler]
            context.set("rverify-is-scheduler", chosen_scheduler == SCHEDULER)

    with _log_errors(f"no other scheduler will stand in for {SCHEDULER}"):
        if modprobe.has_task(SCHEDULER):
            _add_fallback(modprobe.get_task(SCHEDULER))

    with _log_errors("device cgroups are left to Flux's own mapper"):
        # Under systemd, a reload of the configuration can turn device cgroups on later.
        may_load_mapper = context.conf_get("exec.sdexec-constrain-resources") or context.conf_get("systemd.enable")
        if may_load_mapper and not context.dry_run:
            # Put our sdexec-mapper.py ahead of Flux's. The scheduler is then found here too, and not through its stub
            # from `rverify flux install`. So pass on rverify's Python, which that stub would have named.
            module_path = f"{os.path.join(LOAD_DIR, 'modules')}:{context.getenv('FLUX_MODULE_PATH', '')}"
            context.setenv({"FLUX_MODULE_PATH": module_path, "RVERIFY_PYTHON": os.environ.get("RVERIFY_PYTHON")})


def _add_fallback(scheduler_task: Any) -> None:
    """Wrap the task that loads sched-rverify, so that the next scheduler in priority loads if ours fails to."""
    load_ours = scheduler_task.runtask

    def load_ours_or_next(context: Any) -> None:
        with _log_errors(f"{SCHEDULER} did not load, so Flux's own scheduler runs, without the GPU policy"):
            load_ours(context)
            return
        # This is reached only after an exception.
        scheduler_task.disabled = True
        context.set("rverify-is-scheduler", False)
        takeover.run(context)
        context.modprobe.load(scheduler_task.provides)

    scheduler_task.runtask = load_ours_or_next
