"""Find the nodes on which Slurm's masks, such as CUDA_VISIBLE_DEVICES, number the GPUs differently from the runtime.

Slurm counts the GPUs of gres.conf, and its cgroup can hide only those. A runtime counts every GPU of its vendor that it
can open. So a GPU that gres.conf leaves out, such as a display card, or a second vendor, shifts what a mask selects:

    the node has    A100 A100 A100 display A100
    Slurm counts       0    1    2       -    3
    CUDA counts        0    1    2       3    4

Without a device cgroup, so do lines that are not in the driver's order.
"""

from __future__ import annotations

from rverify.binding.runtimes import node_rules
from rverify.plugins.slurm.conf.gres_lines import VENDOR_FLAGS
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet

RENUMBERED_VARIABLE = "RVERIFY_SLURM_MASK"  # Slurm's own mask, which the TaskProlog exports when it renumbers


def mask_to_renumber(config: NodeConfig) -> str | None:
    """Return the name of the variable that holds Slurm's numbers, if a runtime could read them as other GPUs.

    Return None if the numbers agree, if that cannot be known, or if Flags= keeps Slurm from setting such a mask.
    """
    topology = config.topology
    if topology is None or not config.gpus or config.has_missing_gpu:
        return None
    vendors = {topology.gpu(id_).vendor for id_ in config.offered if id_ in topology.gpu_ids}
    if config.offered == topology.gpu_ids and len(vendors) == 1 and not _has_unsafe_order(config):
        return None
    flags = config.registration.env_flags
    for rules in node_rules(topology).vendors:
        slurm_sets_mask = not flags or VENDOR_FLAGS.get(rules.vendor) in flags
        if rules.vendor in vendors and slurm_sets_mask:
            return rules.mask
    return None


def hosts_with_other_numbers(conf: SlurmConf) -> list[str]:
    """Return the hosts whose masks, as far as Slurm's files show, are right only under rverify's TaskProlog."""
    differs_by_node_type: dict[object, bool] = {}
    hosts = []
    for host, node in conf.nodes.items():
        node_type = (id(node), conf.gres_line_indexes(host))
        if node_type not in differs_by_node_type:
            config = NodeConfig(conf, host)
            skips_a_gpu = config.offered != IdSet(range(len(config.offered)))
            differs_by_node_type[node_type] = skips_a_gpu or _has_unsafe_order(config)
        if differs_by_node_type[node_type]:
            hosts.append(host)
    return hosts


def _has_unsafe_order(config: NodeConfig) -> bool:
    """Return whether the lines are not in the driver's order, and no device cgroup makes up for that."""
    return config.ids != sorted(config.ids) and not config.conf.denies_other_gpus
