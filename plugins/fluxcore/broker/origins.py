"""Find a starting broker's resources: in the parent instance's job (`from_parent`), or on the node (`from_node`).

`context` is the object that `flux modprobe` passes to a start-up task.
"""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass, field, replace
from typing import Any

import flux
from flux.job import JobID

from rverify.binding.devices import ACCESSIBLE_VARIABLE
from rverify.binding.runtimes import MASK_VARIABLES
from rverify.plugins.enclosing import explain_withheld_gpus, usable_resources
from rverify.plugins.fluxcore.broker.nesting import Nesting, even_slice
from rverify.plugins.fluxcore.broker.withheld import Withheld, find_withheld, without_gpus
from rverify.plugins.fluxcore.broker_info import GIVEN_TOPOLOGY_VARIABLE, BrokerInfo
from rverify.plugins.fluxcore.rpc import current_r, is_enabled
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, RankGroup, ResourceSet
from rverify.rspec.scheduling import NodeShare
from rverify.topology import live
from rverify.topology.drivers.query import query_drivers
from rverify.topology.model import Topology
from rverify.topology.reader import parse_topology, read_xml

XML_VARIABLE = "FLUX_HWLOC_XMLFILE"  # Flux reads its topology from this file
NOT_THIS_SYSTEM_VARIABLE = "FLUX_HWLOC_XMLFILE_NOT_THISSYSTEM"  # that file describes another machine
_SLURM_VARIABLES = (
    "SLURM_CONF",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_STEP_GPUS",
    "SLURM_JOB_GPUS",
    "SLURMD_NODENAME",
)


@dataclass
class Origin:
    """A broker's share of a larger topology: that of the parent's broker, or of the whole node."""

    xml: str  # the parent broker's topology, or the node's
    source: str  # what messages call that XML
    outer_topology: Topology  # `xml`, parsed
    held: Holding  # the broker's cores and GPUs, numbered as in `xml`
    info: BrokerInfo  # the facts that are known so far. startup.py adds the rest
    r: ResourceSet | None = None  # the instance's R. Only rank 0 works it out, and only where it can
    for_scheduler: dict[str, Any] = field(default_factory=dict)  # goes into the KVS under kvs.INHERITED
    withheld: Withheld = field(default_factory=dict)  # the GPUs of a child's job that are not in `held` or `r`


def from_parent(context: Any, parent: Any, parent_info: BrokerInfo, restrict: bool) -> Origin:
    """Return the origin of a child's broker. `parent` is a handle on the parent's broker on this node."""
    job_r = ResourceSet.from_dict(current_r(parent, JobID(context.attr_get("jobid"))))
    withheld = find_withheld(context, parent, job_r) if restrict else {}  # otherwise Flux makes R, with all of them
    nesting = Nesting(without_gpus(job_r, withheld), Hostlist.parse(context.attr_get("hostlist")))
    withheld_here = withheld.get(parent.get_rank(), IdSet())
    held = parent_info.with_topology_ids(nesting.holding(context.rank))

    xml = parent.rpc("resource.topo-get").get_str()
    source = "the enclosing instance's topology"
    parent_lacks_plugins = parent_info == BrokerInfo()
    if parent_lacks_plugins and _topology_is_this_machine():
        xml = live.add_driver_info(xml, source)

    accessible = None
    if ACCESSIBLE_VARIABLE in os.environ:
        accessible = IdSet.coerce(os.environ[ACCESSIBLE_VARIABLE])
    elif is_enabled(context.attr_get("constrained-resources")):
        accessible = held.gpus | parent_info.with_topology_ids(Holding(gpus=withheld_here)).gpus

    # Include the parent's shares: if the parent only shares a GPU, so does a job that holds it "whole" there.
    shared_gpus = {share.id: share for share in (*parent_info.shares, *nesting.shared_gpus(context.rank))}
    info = BrokerInfo(
        divided=nesting.position(context.rank).brokers_on_node > 1,
        gpu_ids=parent_info.gpu_ids,
        accessible=_as_tuple(accessible),
        shares=tuple(shared_gpus.values()),
        withheld=tuple(withheld_here),
    )
    origin = Origin(xml, source, parse_topology(xml, source), held, info, withheld=withheld)
    if context.rank == 0:
        origin.r = nesting.instance_r()
        shares = nesting.shares()
        origin.for_scheduler["shares"] = None if shares is None else [_stored_share(share) for share in shares]
    return origin


def _stored_share(node: NodeShare) -> dict[str, Any]:
    """Return one rank's share in the form that sched/inventory.py reads from the KVS."""
    gpus = [[gpu.id, gpu.sessions, gpu.max_sessions, gpu.memory] for gpu in node.gpus]
    return {"gpus": gpus, "resources": node.resources, "missing": [list(gpu) for gpu in node.missing]}


def from_node(context: Any) -> Origin | None:
    """Return the origin of a top-level broker, or None in a simulated cluster that has no topology."""
    fake_resources = context.conf_get("fake-resources", {})
    if fake_resources and "hwloc-xml-path" not in fake_resources:
        return None

    # 1. Read the node's topology.
    xml_path = fake_resources.get("hwloc-xml-path") or os.environ.get(XML_VARIABLE)
    if xml_path:
        xml = read_xml(xml_path)
        source = xml_path
        if not fake_resources and _topology_is_this_machine():
            xml = live.add_driver_info(xml, source)
    else:
        xml = live.live_xml()
        source = live.live_source()
    node = parse_topology(xml, source)

    # 2. Find the part of it that the broker may use, under its CPU binding, its masks and any Slurm job.
    # Flux keeps Slurm's variables from everything that it starts, this process included, so ask the broker for them.
    slurm_env = context.rpc("broker.getenv", {"names": list(_SLURM_VARIABLES)}).get()["env"]
    env = {**os.environ, **slurm_env}
    is_simulated = bool(fake_resources) or NOT_THIS_SYSTEM_VARIABLE in env
    if is_simulated and not slurm_env:  # the masks are about this machine's GPUs, not the simulated ones
        env = {name: value for name, value in env.items() if name not in MASK_VARIABLES}
    usable = usable_resources(node, env)
    if node.gpus and not usable.gpus and context.rank == 0:
        print(f"rverify: this instance has no GPU. {explain_withheld_gpus(node, usable, env)}", file=sys.stderr)

    whole_node = parse_topology(xml, source, include_disallowed=True)
    if NOT_THIS_SYSTEM_VARIABLE in env and "SLURM_STEP_ID" in slurm_env:
        # The CPU binding says nothing about a simulated node's cores, so take those of the Slurm job.
        cores = _slurm_job_module().job_layer(env, whole_node).held.cores
    elif is_simulated or context.conf_get("resource", {}).get("norestrict") or not usable.cores:
        cores = node.core_ids
    else:
        cores = usable.cores
    info = BrokerInfo(node=whole_node, slurm=slurm_env, accessible=_as_tuple(usable.accessible))
    origin = Origin(xml, source, node, Holding(cores, usable.gpus), info)

    # 3. Work out the instance's R, if rank 0 can know what the other brokers have. Otherwise Flux discovers it.
    if context.rank == 0:
        broker_hosts = Hostlist.parse(context.attr_get("hostlist"))
        if "SLURM_JOB_ID" in slurm_env and "SLURM_STEP_ID" in slurm_env and len(broker_hosts) > 1:
            job_r = _slurm_job_module().job_as_r(env, whole_node)
            origin.r = replace(Nesting(job_r, broker_hosts).instance_r(), hosts=broker_hosts)
        elif xml_path or len(set(broker_hosts)) == 1:  # all brokers see the same node
            all_ranks = RankGroup(IdSet(range(len(broker_hosts))), IdSet(range(len(cores))), usable.gpus)
            origin.r = ResourceSet((all_ranks,), broker_hosts)
    return origin


def node_xml_with_drivers() -> str | None:
    """Return the XML that Flux would discover, with the GPU drivers' facts added. Return None if they add nothing."""
    if not _topology_is_this_machine():
        return None
    driver_reports = query_drivers()
    if not driver_reports:
        return None
    path = os.environ.get(XML_VARIABLE)
    return live.add_driver_info(read_xml(path), path, driver_reports) if path else live.live_xml()


def leave_out_display_gpus(origin: Origin) -> None:
    """Take display-only GPUs out of a top-level instance, unless they are all that it has or Slurm gave them to it."""
    display_only = IdSet(gpu.id for gpu in origin.outer_topology.gpus if gpu.display_only)
    if "SLURM_JOB_ID" in origin.info.slurm or origin.held.gpus <= display_only:
        return
    origin.held = origin.held._replace(gpus=origin.held.gpus - display_only)
    if origin.r:
        groups = tuple(group._replace(gpus=group.gpus - display_only) for group in origin.r.groups)
        origin.r = replace(origin.r, groups=groups)


def held_within_r(origin: Origin, r: ResourceSet, rank: int) -> Holding:
    """Narrow what a top-level broker could use to what the instance's R gives its rank."""
    in_r = r.holding(rank)
    cores = origin.held.cores
    ranks_on_host = r.hosts.positions(r.hosts[rank])
    # R counts each rank's cores from 0. So brokers on one host take a slice each, if there are enough cores for that.
    cores_for_all = len(in_r.cores) * len(ranks_on_host)
    if len(in_r.cores) < cores_for_all <= len(cores):
        local_index = ranks_on_host.positions(IdSet([rank])).first
        cores = even_slice(cores, local_index, len(ranks_on_host))
    return Holding(cores, origin.held.gpus & in_r.gpus)


def open_parent(context: Any) -> Any:
    """Connect to the parent's broker on this node. Call this only in a child instance."""
    return flux.Flux(context.attr_get("parent-uri"))


def _topology_is_this_machine() -> bool:
    return NOT_THIS_SYSTEM_VARIABLE not in os.environ and GIVEN_TOPOLOGY_VARIABLE not in os.environ


def _as_tuple(ids: IdSet | None) -> tuple[int, ...] | None:
    return None if ids is None else tuple(ids)


def _slurm_job_module() -> Any:
    """Import the Slurm plugin's reader of the current job. Only an instance inside a Slurm job pays for that."""
    from rverify.plugins.slurm.jobs import current_job

    return current_job
