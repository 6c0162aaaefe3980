"""Which of a node's fabrics its GPU jobs talk over."""

from __future__ import annotations

from collections.abc import Sequence

from rverify.topology.model import Gpu, Nic

_ETHERNET = "ethernet"


def serving_fabric(gpus: Sequence[Gpu], nics: Sequence[Nic]) -> str | None:
    """The fabric that is closest to the most GPUs.

    Ethernet beside another fabric is usually for management or storage, so it must be closest to every GPU. Link state
    plays no part, so that like nodes agree.
    """
    fabric_of = {nic.name: nic.fabric for nic in nics if nic.fabric}
    closest = [{fabric_of.get(name) for name in gpu.nics} for gpu in gpus]

    def merit(fabric: str) -> tuple[int, bool, int]:
        served = sum(fabric in fabrics for fabrics in closest)
        is_plausible = fabric != _ETHERNET or served == len(gpus)
        return (served if is_plausible else -1, fabric != _ETHERNET, list(fabric_of.values()).count(fabric))

    return max(sorted(set(fabric_of.values())), key=merit, default=None)
