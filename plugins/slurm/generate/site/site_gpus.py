"""Take from a site's files what a dump cannot say of a host's GPUs: the types that jobs ask for, and device files."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.limits import MAX_GPUS
from rverify.base.text import plural
from rverify.plugins.slurm.conf.node_lines import GresEntry
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.generate.site.site_conf import SiteConf
from rverify.plugins.slurm.lint.hardware import why_gpus_may_be_hidden
from rverify.plugins.slurm.slurmd.autodetect import detected_name
from rverify.plugins.slurm.slurmd.devices import Device, devices_of
from rverify.plugins.slurm.slurmd.identity import MISSING, identify
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.plugins.slurm.slurmd.offer import NodeOffer
from rverify.topology.model import Gpu, Topology


class SiteGpus(NamedTuple):
    """The types and device files that the site has for one host's GPUs, by GPU id."""

    types: dict[int, str]
    files: dict[int, tuple[str, ...]]


def site_gpus(site: SiteConf, offer: NodeOffer) -> SiteGpus:
    """Return the site's type for each GPU on offer, and its device file where the dump records none."""
    declared = [entry for entry in site.site_gres(offer.host) if entry.name == "gpu" and entry.type]
    devices = _listed_devices(site, offer)
    found = SiteGpus({}, {})
    for offered in offer.gpus:
        gpu = offered.gpu
        device = devices.get(gpu.id)
        if type_ := _declared_type(gpu, device, declared, len(offer.gpus)):
            found.types[gpu.id] = type_
        if device and not gpu.device_files and _file_fits_vendor(device, gpu):
            found.files[gpu.id] = device.files
    return found


def require_complete_dump(site: SiteConf, host: str, topology: Topology) -> None:
    """Raise InputError if the site declares more GPUs than the dump has, and the dump could not have shown them."""
    declared = site.nodes[host].total("gpu") if host in site.nodes else 0
    if declared <= len(topology.gpus):
        return
    config = NodeConfig(site, host, topology)
    if not topology.has_io:
        cause: str | None = "it has no I/O devices"
    elif config.topology and len(config.topology.gpus) > len(topology.gpus):
        cause = "hwloc does not show MIG instances"
    else:
        cause = why_gpus_may_be_hidden(config, topology)
    if cause:
        counts = f"{host} has {plural(declared, 'GPU')} here and {len(topology.gpus)} in its dump"
        raise config.node.line.error(f"{counts}, but {cause}. Dump the node again with: rverify dump")


def require_shares_fit(
    site: SiteConf, host: str, names: Collection[str], files: Collection[str], types: Collection[str]
) -> None:
    """Raise InputError if the site's shards or MPS shares name a GPU that the new lines do not have.

    `names` are the shared GRES that are kept. `files` and `types` are those of the new GPU lines.
    """
    fix = "Correct or delete it, or let the policy decide with type_name and max_sessions"
    for entry in site.site_gres(host):
        if entry.name not in names:
            continue
        if not types or (entry.type and entry.type not in types):
            raise InputError(f"{host} has {entry} in its Gres=, and will have no such GPU. {fix}", site.path)
        for record in site.gres_records_of(host):
            unknown_files = [file for file in record.files if file not in files]
            if record.name == entry.name and unknown_files:
                cause = f"this line shares {unknown_files[0]}, which will not be a GPU of {host}"
                raise record.line.error(f"{cause}. {fix}")


def order_change(site: SiteConf, offer: NodeOffer, release: Release | None) -> str | None:
    """Describe the change if one of Slurm's indexes will mean another GPU than it does now. Else return None."""
    if offer.host not in site.nodes:
        return None
    before = NodeConfig(site, offer.host, offer.topology, release).ids
    after = [offered.gpu.id for offered in offer.gpus]
    if all(old == new for old, new in zip(before, after)):
        return None
    orders = f"from {','.join(map(str, before))} to {','.join(map(str, after))}"
    return f"the order of the GPUs changes {orders}, in which SLURM_JOB_GPUS and --gpu-bind=map_gpu count"


def _listed_devices(site: SiteConf, offer: NodeOffer) -> dict[int, Device]:
    """Return the GPUs of gres.conf by id. Return none if one of them is gone, or if a GPU on offer is not listed."""
    records = [record for record in site.gres_records_of(offer.host) if record.name == "gpu" and record.files]
    devices = [device for record in records for device in devices_of(record)]
    matches = identify(devices[:MAX_GPUS], offer.topology)
    by_id = {match.ids.first: device for device, match in zip(devices, matches)}
    all_listed_exist = all(match.basis != MISSING for match in matches)
    all_offered_are_listed = all(offered.gpu.id in by_id for offered in offer.gpus)
    return by_id if all_listed_exist and all_offered_are_listed else {}


def _declared_type(gpu: Gpu, device: Device | None, declared: Sequence[GresEntry], gpu_count: int) -> str | None:
    """Return a GPU's type in Gres=: that of its gres.conf line, else one in its model's name, else the only one."""
    types = [entry.type for entry in declared if entry.type]
    if device and device.type in types:
        return device.type
    # As under AutoDetect, a type that is a part of the card's name stands for that card.
    in_name = [name for name in types if name.lower() in detected_name(gpu) and (gpu.profile or "") in name.lower()]
    if in_name:
        return max(in_name, key=len)
    is_the_only_type = len(declared) == 1 and declared[0].amount == gpu_count and not gpu.is_mig
    return types[0] if is_the_only_type else None


def _file_fits_vendor(device: Device, gpu: Gpu) -> bool:
    """Return whether a line has a single file, of the kind that the GPU's driver makes or of the site's own making."""
    if len(device.files) != 1:
        return False
    if not device.own_file.startswith("/dev/"):  # a guess in its place need not exist, and slurmd would not start
        return True
    return device.card_minor is not None if gpu.vendor == "nvidia" else device.has_render_node
