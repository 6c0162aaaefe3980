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
from rverify.plugins.slurm.slurmd.node_config import NodeConfig

RENUMBERED_VARIABLE = "RVERIFY_SLURM_MASK"  # Slurm's own mask, which the TaskProlog exports when it renumbers


def mask_to_renumber(config: NodeConfig) -> str | None:
    """Return the name of the variable that holds Slurm's numbers, if a runtime could read them as other GPUs.

    Return None if the numbers agree, if that cannot be known, or if Flags= keeps Slurm from setting such a mask.
    """
    topology = config.topology
    if topology is None or not config.gpus or config.has_missing_gpu:
        return None
    vendors = {topology.gpu(id_).vendor for id_ in config.offered if id_ in topology.gpu_ids}
    order_matters = config.ids != sorted(config.ids) and not config.conf.denies_other_gpus
    if config.offered == topology.gpu_ids and len(vendors) == 1 and not order_matters:
        return None
    flags = config.registration.env_flags
    for rules in node_rules(topology).vendors:
        slurm_sets_mask = not flags or VENDOR_FLAGS.get(rules.vendor) in flags
        if rules.vendor in vendors and slurm_sets_mask:
            return rules.mask
    return None
