"""Decide what the order of a node's GPU lines may express, from the site's cgroups and hooks.

Slurm gives jobs, and then their tasks, the GPUs in the order of the lines. Its masks count in that order too, while a
runtime counts in the driver's. So another order than the driver's is safe only under a device cgroup, where a mask
counts the job's own GPUs, or under rverify's TaskProlog, which writes the mask again.
"""

from __future__ import annotations

from typing import NamedTuple

from rverify.plugins.slurm.conf.slurm_conf import FALSE_WORDS, SlurmConf


class LineOrder(NamedTuple):
    """The reasons for which lines may leave the driver's order, and how far that order may go."""

    by_priority: bool = True  # the policy's order of preference
    by_cores: bool = False  # among GPUs of equal priority, the order of the cores that they are next to
    across_sockets: bool = True  # Cores= may be left out, so that the order goes before a job's socket


def safe_order(conf: SlurmConf, host: str) -> LineOrder:
    """Return the order that a site's files allow on a host.

    Nobody asks for the order of the cores, so it is used only where the device cgroup is already in force. A preference
    is asked for, and `gres-conf` lists the cgroup among the edits that it needs. It is left out only at a site that has
    turned the cgroup off and has no TaskProlog to make up for that.
    """
    refuses_cgroup = conf.cgroup_settings.get("constraindevices", "").lower() in FALSE_WORDS
    # Without Cores=, the first of these would reserve nothing, and the second could give one job all of the cores.
    restricted_cores = conf.nodes[host].line.values.get("restrictedcorespergpu", "0") if host in conf.nodes else "0"
    needs_cores = restricted_cores != "0" or conf.has("selecttypeparameters", "enforce_binding_gres")
    return LineOrder(
        by_priority=not refuses_cgroup or conf.runs_our_task_prolog,
        by_cores=conf.denies_other_gpus,
        across_sockets=not needs_cores,
    )
