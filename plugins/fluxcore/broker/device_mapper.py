"""Make a job's device cgroup open the GPUs that the scheduler placed it on.

Under `exec.sdexec-constrain-resources`, Flux's sdexec-mapper module turns the GPU ids in R into systemd's DeviceAllow
property. Its `HwlocMapper` takes GPU N to be the Nth in hwloc's tree, which on many machines is not the card that the
runtime calls N. And it reads only `R_lite`, which lacks a job's shared GPUs.

This module substitutes a subclass that goes by PCI address, and that first adds the shared GPUs to its copy of
`R_lite`. From there on they are mapped as whole ones are. load/modules/sdexec-mapper.py calls it.
"""

from __future__ import annotations

import errno
import json
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEVICE_ID
from rverify.plugins.fluxcore import gpu_properties
from rverify.plugins.fluxcore.broker_info import BrokerInfo, read_broker_info
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import RankGroup, ResourceSet
from rverify.rspec.scheduling import KEY, read_share
from rverify.topology.model import Gpu
from rverify.topology.reader import parse_topology

_DRM_DIRECTORY = "/dev/dri/"


def replace_flux_mapper(handle: Any) -> None:
    """Replace `flux.sdexec.map.HwlocMapper` in place, so that a site's mapper that derives from it is corrected too."""
    import flux.sdexec.map

    from rverify.plugins.fluxcore import kvs

    def read_own_info() -> BrokerInfo:
        return read_broker_info(handle.attr_get("local-uri"), handle.get_rank())

    @cache
    def read_instance_r() -> ResourceSet:
        return ResourceSet.from_dict(kvs.get(handle, "resource.R"), "this instance's R")

    flux.sdexec.map.HwlocMapper = pci_mapper_class(flux.sdexec.map.HwlocMapper, read_own_info, read_instance_r)


def pci_mapper_class(
    base_class: Any,
    read_info: Callable[[], BrokerInfo] = BrokerInfo,
    read_instance_r: Callable[[], ResourceSet | None] = lambda: None,
) -> Any:
    """Return a subclass of a Flux mapper class that finds each GPU by its PCI address, and opens shared GPUs too.

    The two functions are called only once a GPU job starts: the module may load before there is anything to read.
    """

    def map_with_shared_gpus(map_r: Callable[..., Any], rank: int, r: Any, *arguments: Any, **options: Any) -> Any:
        return map_r(_with_shared_gpus(r, rank, read_instance_r), *arguments, **options)

    class PciMapper(base_class):  # type: ignore[misc]
        def __init__(self, xml: str, rank: int = 0) -> None:
            super().__init__(xml, rank)
            # The prefix keeps these apart from the attributes of Flux's class and of a site's.
            self._rverify_xml = xml
            self._rverify_gpus: dict[int, Gpu] | None = None
            # An override would come after a site's own `map`, which may read R itself and never call `super`.
            self.map: Callable[..., Any] = partial(map_with_shared_gpus, self.map, rank)

        def map_gpus(self, gpus: str) -> Any:
            """Return the systemd properties that let a job open the GPUs of this idset."""
            if not gpus:  # a topology that we cannot read must not stop the jobs that need no GPU
                return super().map_gpus(gpus)
            if self._rverify_gpus is None:
                topology = read_info().with_r_ids(parse_topology(self._rverify_xml, "this broker's topology"))
                self._rverify_gpus = {gpu.id: gpu for gpu in topology.gpus}
            entries: list[str] = []
            for gpu_id in IdSet.parse(gpus):
                gpu = self._rverify_gpus.get(gpu_id)
                if gpu is None or gpu.pci is None:
                    raise OSError(errno.ENODEV, f"rverify: GPU {gpu_id} has no PCI address in this node's topology")
                entries += _allowed_devices(gpu, self._discover_gpu_devices(gpu.pci))
            return {"DeviceAllow": ",".join(dict.fromkeys(entries))}  # each entry once

    return PciMapper


def _with_shared_gpus(r: Any, rank: int, read_instance_r: Callable[[], ResourceSet | None]) -> Any:
    """Return a job's R with the GPUs that it shares on this rank added to `R_lite`, or `r` itself if there are none.

    `r` is JSON text, as sdexec sends it, or a dict, or Flux's `ResourceSet`. The result has the same form.
    """
    if isinstance(r, Mapping):
        text = json.dumps(r)
    elif isinstance(r, str):
        text = r
    else:
        text = r.encode()
    if KEY not in text:  # it is in the properties' names too. Any other R is left to Flux, unparsed
        return r
    try:
        job_r = ResourceSet.from_dict(json.loads(text))
    except InputError:
        return r
    shared = _shared_gpus(job_r, rank, read_instance_r)
    if not shared:
        return r

    this_rank = IdSet([rank])
    addition = ResourceSet((RankGroup(this_rank, IdSet(), shared),), job_r.hosts_of(this_rank))
    data = (job_r | addition).to_dict()
    if isinstance(r, Mapping):
        return data
    return json.dumps(data) if isinstance(r, str) else type(r)(data)


def _shared_gpus(job_r: ResourceSet, rank: int, read_instance_r: Callable[[], ResourceSet | None]) -> IdSet:
    """Return the GPUs that a job shares on one rank.

    The R from job-exec names them in its properties. A job's whole R, as in the KVS, has them under `scheduling` too.
    """
    if rank not in job_r.ranks:
        return IdSet()
    in_properties = gpu_properties.gpus_of_rank(job_r.properties, rank)
    in_record = _recorded_shared_gpus(job_r, rank)
    if not in_properties and not in_record:
        return IdSet()

    # Other schedulers copy both from the instance's R to every job. They are then about the enclosing job.
    instance_r = read_instance_r()
    if instance_r is not None:
        in_properties -= gpu_properties.gpus_of_rank(instance_r.properties, rank)
        if _record_of(job_r) == _record_of(instance_r):
            in_record = IdSet()
    return in_properties | in_record


def _record_of(r: ResourceSet) -> Any:
    return r.scheduling.get(KEY) if isinstance(r.scheduling, Mapping) else None


def _recorded_shared_gpus(r: ResourceSet, rank: int) -> IdSet:
    """Return a rank's shared GPUs from `R.scheduling`. A record that is unreadable or ambiguous gives none."""
    try:
        share = read_share(r.scheduling, r.hosts)
    except InputError:
        return IdSet()
    if share is None:
        return IdSet()
    node = share.nodes[r.ranks.positions(IdSet([rank])).first]
    gpus = IdSet(gpu.id for gpu in node.gpus if gpu.sessions and gpu.id <= MAX_DEVICE_ID)
    # A host has an entry for each of its brokers. If R was cut down to fewer ranks, nothing says whose is whose.
    if gpus and len(_record_of(r)["hosts"][node.host]) != len(r.hosts.positions(node.host)):
        return IdSet()
    return gpus


def _allowed_devices(gpu: Gpu, card_entries: Iterable[str]) -> list[str]:
    """Return the DeviceAllow entries for a GPU or a partition of one.

    `card_entries` are those that Flux would give for the whole PCI device. They include the driver's control files.
    """
    own_entries = [f"{path} rw" for path in gpu.device_files]
    if gpu.partition is None:
        return [*card_entries, *own_entries]
    if own_entries:  # leave out the card's DRM files, which are those of its first partition
        return [*(entry for entry in card_entries if not entry.startswith(_DRM_DIRECTORY)), *own_entries]
    if gpu.vendor == "intel":  # tiles have no files of their own
        return list(card_entries)
    raise OSError(errno.ENODEV, f"rverify: nothing records the device files of {gpu.describe()}. See: rverify doctor")
