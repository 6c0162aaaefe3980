"""Make a job's device cgroup open the GPUs that were placed.

Flux takes GPU N for the Nth in hwloc's tree, which on many machines is another card than the runtime's N.
"""

from __future__ import annotations

import errno
from collections.abc import Callable, Iterable
from typing import Any

from rverify.plugins.fluxcore.notes import BrokerNote, read_note
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu
from rverify.topology.reader import parse_topology

_DRM = "/dev/dri/"


def replace_flux_mapper(handle: Any) -> None:
    """In place, so that a site's own mapper, which derives from Flux's, gets the right cards too."""
    import flux.sdexec.map

    def read_own_note() -> BrokerNote:
        return read_note(handle.attr_get("local-uri"), handle.get_rank())

    flux.sdexec.map.HwlocMapper = by_identity(flux.sdexec.map.HwlocMapper, read_own_note)


def by_identity(flux_mapper: Any, note: Callable[[], BrokerNote] = BrokerNote) -> Any:
    class IdentityMapper(flux_mapper):  # type: ignore[misc]
        def __init__(self, xml: str, rank: int = 0) -> None:
            super().__init__(xml, rank)
            self._rverify_xml = xml
            self._rverify_gpus: dict[int, Gpu] | None = None

        def map_gpus(self, gpus: str) -> Any:
            if not gpus:  # a topology that we cannot read must not stop the jobs that need no GPU
                return super().map_gpus(gpus)
            if self._rverify_gpus is None:
                view = note().as_r_counts(parse_topology(self._rverify_xml, "this broker's topology"))
                self._rverify_gpus = {gpu.id: gpu for gpu in view.gpus}
            entries: list[str] = []
            for gpu_id in IdSet.parse(gpus):
                gpu = self._rverify_gpus.get(gpu_id)
                if gpu is None or gpu.pci is None:
                    raise OSError(errno.ENODEV, f"rverify: GPU {gpu_id} has no PCI address in this node's topology")
                entries += allowed_devices(gpu, self._discover_gpu_devices(gpu.pci))
            return {"DeviceAllow": ",".join(dict.fromkeys(entries))}

    return IdentityMapper


def allowed_devices(gpu: Gpu, of_card: Iterable[str]) -> list[str]:
    """`of_card` is what Flux would allow for the GPU's PCI device, with the driver's control files."""
    own = [f"{path} rw" for path in gpu.device_files]
    if gpu.partition is None:
        return [*of_card, *own]
    if own:  # the card's DRM files are those of its first partition
        return [*(entry for entry in of_card if not entry.startswith(_DRM)), *own]
    if gpu.vendor == "intel":  # tiles have no files of their own
        return list(of_card)
    raise OSError(errno.ENODEV, f"rverify: nothing records the device files of {gpu.describe()}. See: rverify doctor")
