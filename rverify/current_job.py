"""Verify the job that this process runs in, up to the outermost allocation: a job of Flux, of Slurm or of `run`.

Any of the three can run inside another, and leaves the other's variables in the environment. Each adapter is imported
only where its variables are set.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from rverify.base.errors import InputError, RverifyError
from rverify.base.text import quoted
from rverify.local.system.marks import JOB_VARIABLE
from rverify.plugins.enclosing import usable_resources
from rverify.topology.drivers import processes
from rverify.topology.drivers.confinement import MANAGER_VARIABLES, own_confinement
from rverify.topology.drivers.readings import without_health
from rverify.topology.model import Topology
from rverify.verify.findings import Report
from rverify.verify.layers import Layer, Process, check_layers
from rverify.verify.runtime import with_runtime_findings

if TYPE_CHECKING:
    from rverify.local.job_chain import LocalJobs

_ADVICE = "give the R to check, as in: rverify check R.json"


def check_current_job(env: Mapping[str, str] | None = None, topology: Topology | None = None) -> Report:
    """Check the job of Flux, Slurm, `run` or `lease` that `env` belongs to, and each allocation around it.

    The vendor's runtime is asked, in a child process, which cards the masks in `env` select.

    `env` is by default this process's environment. `topology` is the whole node; by default it comes from Flux, from
    the state directory, or from this machine. Raises `InputError` outside a job.
    """
    env = os.environ if env is None else env
    if env.get(JOB_VARIABLE):
        from rverify.local.job_chain import local_jobs

        jobs = local_jobs(env)
        if jobs and _is_innermost(jobs, env):
            return _check_local_job(jobs, env, topology)
    # Flux takes Slurm's variables out of its jobs. So if both are set, the Slurm job is the inner one.
    if "SLURM_JOB_ID" in env:
        from rverify.plugins.slurm.jobs.current_job import check_slurm_job

        return check_slurm_job(env, topology)
    if "FLUX_URI" in env:
        from rverify.plugins.fluxcore.client.job_chain import check_flux_job

        return check_flux_job(env, topology)
    if env.get(JOB_VARIABLE):
        raise InputError(f"job {quoted(env[JOB_VARIABLE])} of `rverify run` is not running here; {_ADVICE}")
    raise InputError(f"this is not inside a job of Flux, Slurm or `rverify run`; {_ADVICE}")


def _is_innermost(jobs: LocalJobs, env: Mapping[str, str]) -> bool:
    """Return whether the caller is in the same job of Flux or Slurm as its `run` is, and not in one that it started."""
    outside = (jobs.supervisor and processes.environment(jobs.supervisor)) or {}
    if not outside and (confinement := own_confinement()):
        outside = dict(confinement.manager_variables)
    return all(env[name] == outside.get(name) for name in MANAGER_VARIABLES if name in env)


def _check_local_job(jobs: LocalJobs, env: Mapping[str, str], topology: Topology | None) -> Report:
    node = topology or jobs.layers[-1].view
    accessible = usable_resources(node, env).accessible
    layers = [*_manager_layers(env, without_health(node)), *jobs.layers]
    report = check_layers(node, layers, Process(env, accessible))
    return with_runtime_findings(report, node, env, accessible)


def _manager_layers(env: Mapping[str, str], node: Topology) -> list[Layer]:
    """Return the allocations of Flux and Slurm around a job of `run`."""
    # The job is still worth checking if the manager does not answer, or has not allocated this node, as under salloc.
    with contextlib.suppress(RverifyError):
        if "SLURM_JOB_ID" in env:
            from rverify.plugins.slurm.jobs.current_job import job_layer

            return [job_layer(env, node)]
        if "FLUX_JOB_ID" in env:
            from rverify.plugins.fluxcore.client.job_chain import flux_job_chain

            return flux_job_chain(env).layers
    return []
