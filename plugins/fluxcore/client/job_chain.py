"""Run `rverify check` inside a Flux job, over the whole chain of allocations around it.

The chain goes up through each enclosing instance, and on to a Slurm job around the top one. Each link becomes a
`Layer`, and verify/layers.py judges them.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from rverify.binding.devices import ACCESSIBLE_VARIABLE
from rverify.plugins.fluxcore.broker_info import TASK_GPUS_VARIABLE, WITHHELD_GPUS_VARIABLE, read_broker_info
from rverify.plugins.fluxcore.client.service import Bridge
from rverify.plugins.fluxcore.driver_cache import driver_cache_path, read_driver_cache
from rverify.rspec.idset import IdSet
from rverify.rspec.jobspec import read_jobspec
from rverify.rspec.resource_set import Holding, ResourceSet
from rverify.rspec.scheduling import read_share
from rverify.topology.drivers.readings import with_health, without_health
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology
from rverify.verify.findings import Report
from rverify.verify.layers import Layer, Process, TaskBooking, check_layers
from rverify.verify.runtime import with_runtime_findings


class _Level(NamedTuple):
    """One enclosing instance: its broker on this node, and its job that contains the caller. bridge.py fills it in."""

    uri: str
    rank: int
    xml: str  # the broker's topology
    constrained: bool  # the instance itself runs in a device cgroup
    r: Any  # the job's R, or the instance's if there is no job
    job_id: str | None = None  # None if the caller is the instance's initial program
    gpu_affinity: Any = None  # the job's shell option of that name
    jobspec_resources: Any = None
    is_slot_per_task: bool = True  # False where the tasks are counted by node or core, as with --tasks-per-node


class JobChain(NamedTuple):
    """The allocations around a process, and the process itself."""

    node: Topology  # the whole node
    layers: list[Layer]  # outermost first
    process: Process | None  # None for an instance's initial program
    accessible: IdSet | None  # the GPUs that a device cgroup lets it open


def check_flux_job(env: Mapping[str, str], topology: Topology | None = None) -> Report:
    """Check the Flux job that `env` belongs to. `topology` replaces the whole node's, as the top instance saw it."""
    chain = flux_job_chain(env, topology)
    report = check_layers(chain.node, chain.layers, chain.process)
    return with_runtime_findings(report, chain.node, env, chain.accessible)


def flux_job_chain(env: Mapping[str, str], topology: Topology | None = None) -> JobChain:
    """Return the allocations around the Flux job that `env` belongs to."""
    innermost_first = Bridge(env=env).call("enclosing_instances", env.get("FLUX_JOB_ID"))
    # These three lists run from the top instance down to the caller's.
    levels = [_Level(**fields) for fields in reversed(innermost_first)]
    infos = [read_broker_info(level.uri, level.rank) for level in levels]
    topologies = _broker_topologies(levels)

    node = topology or infos[0].node or topologies[0]
    layers = _slurm_layers(infos[0].slurm, env, without_health(node), topologies[0], levels[0].rank)
    accessible = IdSet.coerce(env[ACCESSIBLE_VARIABLE]) if ACCESSIBLE_VARIABLE in env else None
    for depth, level in enumerate(levels):
        # A child's topology must show what its job holds here, unless several brokers divide that.
        has_undivided_child = depth + 1 < len(levels) and not infos[depth + 1].divided
        child_topology = topologies[depth + 1] if has_undivided_child else None
        layer = _flux_layer(level, topologies[depth], child_topology)
        # A job does not get the GPUs of its R that are out of service.
        if depth + 1 < len(levels):
            withheld = IdSet(infos[depth + 1].withheld)
        else:
            withheld = IdSet.coerce(env.get(WITHHELD_GPUS_VARIABLE, "") if level.job_id else "")
        held = infos[depth].with_topology_ids(layer.held._replace(gpus=layer.held.gpus - withheld))
        if level.constrained and not topologies[depth].stamped and layers:
            # In a device cgroup, a child without the plugins counts the GPUs of its job from 0.
            accessible = layers[-1].held.gpus
            held = held._replace(gpus=accessible.select(held.gpus))
        layers.append(layer._replace(held=held))
    return JobChain(node, layers, _calling_task(levels[-1], env, accessible, infos[-1].simulated), accessible)


def _broker_topologies(levels: list[_Level]) -> list[Topology]:
    """Return each level's topology. Only the innermost shows GPU health: the outer jobs may hold other GPUs too."""
    *outer, innermost = (parse_topology(level.xml, f"the topology of {level.uri}") for level in levels)
    return [*map(without_health, outer), _with_current_health(innermost, levels[-1])]


def _with_current_health(topology: Topology, level: _Level) -> Topology:
    try:
        return with_health(topology, read_driver_cache(driver_cache_path(level.uri, level.rank)))
    except FileNotFoundError:  # no driver is monitored
        return topology


def _calling_task(level: _Level, env: Mapping[str, str], accessible: IdSet | None, simulated: bool) -> Process | None:
    """Describe the calling task. Return None for an initial program, which has the mask of the instance's own job."""
    if not level.job_id:
        return None
    has_own_gpus = level.gpu_affinity not in (None, "on") or TASK_GPUS_VARIABLE in env
    is_bound = level.gpu_affinity != "off"
    return Process(env, accessible, has_own_gpus, _bound_cpus(simulated), _task_booking(level, env), is_bound)


def _task_booking(level: _Level, env: Mapping[str, str]) -> TaskBooking | None:
    """Return what was booked for the calling task, if its job shares GPUs."""
    r = ResourceSet.from_dict(level.r)
    share = read_share(r.scheduling, r.hosts)
    if share is None or not any(gpu.sessions for node in share.nodes for gpu in node.gpus):
        return None
    task_gpus = None
    if env.get(TASK_GPUS_VARIABLE) and level.gpu_affinity != "off":
        task_gpus = IdSet.coerce(env[TASK_GPUS_VARIABLE])
    if not level.is_slot_per_task:
        return TaskBooking(task_gpus, None)
    jobspec = read_jobspec({"resources": level.jobspec_resources}, flatten_levels=True)
    return TaskBooking(task_gpus, jobspec.gpus)


def _bound_cpus(simulated: bool) -> IdSet | None:
    """Return this process's CPUs, or None if it is unbound on a simulated node: they would be the real machine's."""
    cpus = IdSet(os.sched_getaffinity(0))
    return None if simulated and len(cpus) == os.cpu_count() else cpus


def _flux_layer(level: _Level, topology: Topology, child_topology: Topology | None) -> Layer:
    r = ResourceSet.from_dict(level.r).with_shared_gpus()
    label = f"Flux job {level.job_id}" if level.job_id else "this Flux instance"
    host = r.hosts_of(IdSet([level.rank]))[0] if level.rank in r.ranks else "?"
    return Layer(label, level.rank, host, r.holding(level.rank), topology, child_topology, r.expiration)


def _slurm_layers(
    slurm_env: Mapping[str, str], env: Mapping[str, str], node: Topology, top_topology: Topology, rank: int
) -> list[Layer]:
    """Return the layers of the Slurm job and of the top instance in it, or none if there is no Slurm job."""
    if "SLURM_JOB_ID" not in slurm_env:
        return []
    from rverify.plugins.slurm.jobs.current_job import job_layer

    slurm_job = job_layer({**env, **slurm_env}, node)
    held = Holding(top_topology.core_ids, top_topology.gpu_ids)
    top_instance = Layer("the top Flux instance", rank, slurm_job.host, held, top_topology, None, slurm_job.expiration)
    return [slurm_job, top_instance]
