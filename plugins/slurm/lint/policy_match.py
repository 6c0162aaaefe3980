"""Find where one node's Slurm configuration disagrees with a policy: in its GPUs, shards, types, order or mode."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rverify.base.text import named_ids, plural
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf.releases import LEAST_LOADED_SHARDS, Release, has_feature
from rverify.plugins.slurm.slurmd.line_order import safe_order
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.plugins.slurm.slurmd.offer import NodeOffer, OfferedGpu
from rverify.rspec.idset import IdSet
from rverify.topology.faults import ERROR, WARNING, Fault
from rverify.topology.model import Gpu, Topology


def placeholder_topology(ids: IdSet) -> Topology:
    """Return a topology with only these GPU ids, so that a policy's rules by id apply to a node without a dump."""
    return Topology(None, (), tuple(Gpu(id_, id_, "unknown") for id_ in ids))


def policy_faults(config: NodeConfig, policy: Policy, release: Release | None) -> Iterator[Fault]:
    """Yield each difference between a node's configuration and what `gres-conf` would write for the policy."""
    if not config.gpus:
        return
    listed_ids = config.ids_at(range(len(config.gpus)))
    topology = config.topology or placeholder_topology(listed_ids)
    listed_types = {id_: device.type or "" for id_, device in zip(config.ids, config.gpus)}
    offer = NodeOffer(topology, policy, config.host, listed_types)
    wanted = {id_: offered for offered in offer.gpus for id_ in offered.ids}

    unwanted_ids = listed_ids - IdSet(wanted)
    if unwanted_ids & topology.gpu_ids:
        text = f"gres.conf offers {named_ids('GPU', unwanted_ids)}, which the policy does not use."
        yield _mismatch(unwanted_ids, text)
    unlisted_ids = IdSet(wanted) - listed_ids
    if unlisted_ids:
        yield _mismatch(unlisted_ids, f"the policy uses {named_ids('GPU', unlisted_ids)}, which gres.conf lacks.")

    yield from _shard_and_type_faults(config, offer, wanted)
    yield from _order_faults(config, offer, wanted)

    wants_least_loaded = policy.mode == "load"
    can_have_least_loaded = any(config.shares()) and has_feature(release, LEAST_LOADED_SHARDS)
    if can_have_least_loaded and wants_least_loaded != config.conf.has("selecttypeparameters", "ll_shared_gres"):
        where = "in" if wants_least_loaded else "out of"
        yield _mismatch(listed_ids, f"mode {policy.mode} needs LL_SHARED_GRES {where} SelectTypeParameters.", WARNING)


def _order_faults(config: NodeConfig, offer: NodeOffer, wanted: Mapping[int, OfferedGpu]) -> Iterator[Fault]:
    """Yield a fault if Slurm would take the GPUs in another order than the policy prefers."""
    ids = config.ids_at(range(len(config.gpus)))
    order = safe_order(config.conf, config.host)
    # The order is right if priorities never rise, or if it is the best that Slurm allows, with each type together.
    priorities = [wanted[id_].priority for id_ in config.ids if id_ in wanted]
    best_priorities = [offered.priority for offered in offer.gpus]
    if priorities not in (sorted(priorities, reverse=True), best_priorities):
        actual = ", ".join(map(str, config.ids))
        preferred = ", ".join(str(offered.ids.first) for offered in offer.gpus)
        text = f"gres.conf lists the GPUs as {actual}, and the policy prefers {preferred}."
        if config.is_generated and config.autodetect:
            yield _mismatch(ids, f"{text} That needs --no-autodetect.", WARNING)
        elif config.is_generated and not order.by_priority:
            yield _mismatch(ids, f"{text} That needs ConstrainDevices=yes, or the TaskProlog.", WARNING)
        else:
            yield _mismatch(ids, text)
    elif offer.is_strictly_ordered and order.across_sockets and len({gpu.cores for gpu in config.gpus}) > 1:
        yield _mismatch(ids, "by Cores=, Slurm puts a job's socket before the order of mode priority.", WARNING)
    elif offer.is_strictly_ordered and any(gpu.links for gpu in config.gpus):
        yield _mismatch(ids, "by Links=, Slurm can put a linked GPU before the order of mode priority.", WARNING)


def _shard_and_type_faults(config: NodeConfig, offer: NodeOffer, wanted: Mapping[int, OfferedGpu]) -> Iterator[Fault]:
    for device, id_, shards in zip(config.gpus, config.ids, config.shares()):
        offered = wanted.get(id_)
        if offered is None:
            continue
        if max(shards, 1) != max(offer.shards(offered), 1):  # with no shards or with one, a GPU takes one job
            text = f"GPU {id_} has {plural(shards, 'shard')}, and its limit is {offered.max_sessions}."
            yield _mismatch(IdSet([id_]), text)
        if offered.is_named_by_policy and device.type != offered.type:
            yield _mismatch(IdSet([id_]), f"GPU {id_} has the type {device.type}, and the policy says {offered.type}.")


def _mismatch(ids: IdSet, text: str, severity: str = ERROR) -> Fault:
    return Fault("policy-mismatch", severity, ids, f"{text} Write the lines with: rverify slurm gres-conf")
