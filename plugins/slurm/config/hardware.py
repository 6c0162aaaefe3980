"""Where one node's Slurm configuration disagrees with its hardware, or with the policy."""

from __future__ import annotations

from collections.abc import Iterator

from rverify.base.text import named_ids, plural
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.config.gres_conf import in_preference_order, kind_of
from rverify.plugins.slurm.config.traps import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu, Topology
from rverify.verify.findings import ERROR, WARNING, Fault


def missing_hardware(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    """What the configuration promises and the node lacks."""
    declared = sum(count for name, _, count in config.node.gres if name == "gpu")
    ids = IdSet(config.ids) or IdSet(range(min(declared, 1024)))
    lost = ids - topology.gpu_ids
    if lost and not topology.has_io:
        yield Fault("no-io-devices", ERROR, lost, "the topology has no I/O devices, so it cannot vouch for a GPU.")
    elif lost:
        files = ", ".join(gpu.file or "" for gpu, id_ in zip(config.gpus, config.ids) if id_ in lost)
        offered = named_ids("GPU", lost) + (files and f" ({files})")
        text = f"Slurm offers {offered}, but the node has {named_ids('GPU', topology.gpu_ids)}."
        yield Fault("gpu-missing", ERROR, lost, text)
    cores, present = config.node.sockets * config.node.cores_per_socket, len(topology.cores)
    # A line that gives only CPUs= may be counting threads.
    if present and cores > (
        present if "corespersocket" in config.node.line.values else len(topology.pus_of(topology.core_ids))
    ):
        text = f"{config.node.line.place} has {plural(cores, 'core')}, but the node has {present}."
        yield Fault("core-missing", ERROR, IdSet(range(present, cores)), text)


def against_hardware(config: NodeConfig, topology: Topology) -> Iterator[Fault]:
    yield from missing_hardware(config, topology)
    unlisted = topology.gpu_ids - IdSet(config.ids)
    if unlisted and not config.autodetect:
        yield Fault(
            "gpu-extra",
            WARNING,
            unlisted,
            f"gres.conf leaves out {named_ids('GPU', unlisted)}, which any job can open.",
        )
    for device, id_ in zip(config.gpus, config.ids):
        gpu = topology.gpu(id_) if id_ in topology.gpu_ids else None
        if gpu and gpu.cores and device.cores and not device.cores & gpu.cores:
            text = f"{device.line.place} has Cores={device.cores}, but {gpu.describe()} is next to cores {gpu.cores}."
            yield Fault("cores-not-local", ERROR, IdSet([id_]), text)
    unbound = IdSet(id_ for gpu, id_ in zip(config.gpus, config.ids) if not gpu.cores) & topology.gpu_ids
    if not config.autodetect and any(topology.gpu(id_).cores not in (topology.core_ids, IdSet()) for id_ in unbound):
        yield Fault(
            "cores-not-given", WARNING, unbound, "without Cores=, Slurm pairs jobs with GPUs far from their cores."
        )


def against_policy(config: NodeConfig, policy: Policy) -> Iterator[Fault]:
    # Without a topology, rules by id still apply.
    topology = config.topology or Topology(None, (), tuple(Gpu(id_, id_, "unknown") for id_ in sorted(set(config.ids))))
    slots = in_preference_order(kind_of(topology, policy, config.host))
    wanted, listed = {slot.gpu.id: slot for slot in slots}, IdSet(config.ids)
    if not config.gpus:
        return

    def mismatch(ids: IdSet, text: str, severity: str = ERROR) -> Fault:
        return Fault("policy-mismatch", severity, ids, f"{text} Write the lines with: rverify slurm gres-conf")

    for ids, text in (
        (listed - IdSet(wanted), "gres.conf offers {}, which the policy does not use."),
        (IdSet(wanted) - listed, "the policy uses {}, which gres.conf lacks."),
    ):
        if ids & topology.gpu_ids:
            yield mismatch(ids, text.format(named_ids("GPU", ids)))
    spread = sum(count for name, _, count in config.node.gres if name == "shard") // len(config.gpus)
    counts = {shards.file: shards.amount for shards in config.shards if shards.file}
    for gpu, id_ in zip(config.gpus, config.ids):
        count = counts.get(gpu.file or "", 0 if counts else spread)
        if id_ in wanted and max(count, 1) != wanted[id_].limit:
            yield mismatch(
                IdSet([id_]), f"GPU {id_} has {plural(count, 'shard')}, and its limit is {wanted[id_].limit}."
            )
    priorities = [wanted[id_].priority for id_ in config.ids if id_ in wanted]
    if priorities != sorted(priorities, reverse=True):
        orders = (", ".join(map(str, ids)) for ids in (config.ids, wanted))
        yield mismatch(listed, "gres.conf lists the GPUs as {}, and the policy prefers {}.".format(*orders))
    if (counts or spread) and (policy.mode == "load") != config.conf.has("selecttypeparameters", "ll_shared_gres"):
        where = "in" if policy.mode == "load" else "out of"
        yield mismatch(listed, f"mode {policy.mode} needs LL_SHARED_GRES {where} SelectTypeParameters.", WARNING)
