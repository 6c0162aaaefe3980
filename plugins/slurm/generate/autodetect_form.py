"""Write a node's GPUs in the form that leaves AutoDetect on, for `gres-conf --autodetect`.

Slurm records gres/gpuutil and gres/gpumem only under AutoDetect. The plugin then sorts the GPUs in the driver's order,
and drops one whose Cores= or Links= is not what the driver reports. So in this form the lines have neither. They keep
File=, with which a GPU stays even if the plugin cannot be loaded.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from rverify.base.text import named_ids
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.slurmd.autodetect import detected_name, detection_order, setting_in_force
from rverify.plugins.slurm.slurmd.cpu_layout import Sockets, core_ids_to_indexes
from rverify.plugins.slurm.slurmd.identity import ID_COMMENT
from rverify.plugins.slurm.slurmd.line_order import LineOrder
from rverify.plugins.slurm.slurmd.offer import NodeOffer, default_type

_ACCOUNTING_PLUGINS = {"nvidia": "nvml", "amd": "rsmi"}  # the others report no use
_TYPE_IN_NAME = re.compile(r"[a-z][a-z0-9_.-]*")


class AutoDetectForm:
    """The choice of one host between this form and AutoDetect=off.

    `is_wanted` is the flag of the command. If it is None, a host keeps the form that an earlier run gave it. `plugin`
    is the value for AutoDetect=, or None if it is to be off, and `warnings` say why it cannot be on.
    """

    def __init__(
        self, site: SlurmConf, offer: NodeOffer, sockets: Sockets, release: Release | None, is_wanted: bool | None
    ) -> None:
        self.plugin: str | None = None
        self.warnings: list[str] = []
        self._offer = offer
        self._release = release
        declared = site.nodes[offer.host].gres if offer.host in site.nodes else ()
        self._has_types = any(entry.name == "gpu" and entry.type for entry in declared)
        lines = [gres_line.line for gres_line in site.gres_lines_of(offer.host)]
        in_force = setting_in_force(lines, release, faults=[])
        if is_wanted is None:
            is_wanted = in_force is not None and any(line.comment.startswith(ID_COMMENT) for line in lines)
        if not is_wanted or not offer.gpus:
            return

        vendor = offer.gpus[0].gpu.vendor
        plugin = _ACCOUNTING_PLUGINS.get(vendor)
        # Where the plugin is in force already, Slurm evidently takes the cores that it finds.
        checks_cores = in_force is None and releases.or_assumed(release) >= releases.WHOLE_SOCKETS
        if in_force and in_force.plugin.vendor in (vendor, None):
            plugin = in_force.plugin.name

        if offer.unused:
            self._refuse(f"it would find {named_ids('GPU', offer.unused)}, which the policy leaves out")
        elif len(offer.topology.vendors) > 1:
            self._refuse("it finds the GPUs of only one vendor")
        elif plugin is None:
            self._refuse(f"Slurm records no use of {vendor} GPUs")
        elif checks_cores and self._splits_a_socket(sockets):
            fix = "It needs numa_node_as_socket or l3cache_as_socket in SlurmdParameters"
            self._refuse(f"it would find cores that are a part of a socket, which Slurm refuses. {fix}")
        else:
            self.plugin = plugin

    def offer(self, site_types: Mapping[int, str]) -> NodeOffer:
        """Return the host's GPUs with types that the plugin matches, and in the order that it gives them."""
        draft = self._offer
        order = LineOrder(by_priority=False, across_sockets=False)
        offer = NodeOffer(draft.topology, draft.policy, draft.host, self._types(site_types), order)
        offer.gpus.sort(key=lambda offered: detection_order(offered.gpu.id, offered.gpu.is_mig, self._release))
        return offer

    def _types(self, site_types: Mapping[int, str]) -> dict[int, str]:
        """Return each GPU's type, for where the policy names none. The plugin matches only a part of a card's name.

        The name of an AMD card cannot be told from a dump. So the GPUs get no type unless jobs may be asking for one.
        """
        gpus = self._offer.gpus
        are_named = any(offered.is_named_by_policy or offered.gpu.is_mig for offered in gpus)
        if not (self._has_types or site_types or are_named):
            return {offered.gpu.id: "" for offered in gpus}
        types = {}
        for offered in gpus:
            name = detected_name(offered.gpu)
            found = _TYPE_IN_NAME.search(name)
            if found and default_type(offered.gpu) not in name:
                types[offered.gpu.id] = found[0]
        return {**types, **site_types}

    def _refuse(self, reason: str) -> None:
        self.warnings.append(f"AutoDetect cannot be on: {reason}")

    def _splits_a_socket(self, sockets: Sockets) -> bool:
        gpus = [offered.gpu for offered in self._offer.gpus]
        return any(core_ids_to_indexes(gpu.cores, sockets.cores) != sockets.cores_near(gpu) for gpu in gpus)
