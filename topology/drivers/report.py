"""The report that a vendor's driver gives of the node, in the same form for every vendor.

A report travels as JSON, in which each record is a list of its fields. So add a field only at the end, with a default.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from rverify.topology.drivers.states import OK

_PLACEHOLDER = "none"


def placeholder_address(index: int) -> str:
    """Return what stands for the address, in a report, of a GPU that has none, such as a Jetson's."""
    return f"{_PLACEHOLDER}{index}"


def is_placeholder(address: str | None) -> bool:
    """Return whether this is a result of `placeholder_address`."""
    return address is not None and address.startswith(_PLACEHOLDER)


class Process(NamedTuple):
    """A process that has the GPU open."""

    pid: int
    memory: int | None = None  # bytes that it holds there


class GpuUsage(NamedTuple):
    """The usage that is measured on a GPU. A figure that the driver does not give is None."""

    memory: int | None = None  # bytes in use
    utilization: int | None = None  # percent
    processes: tuple[Process, ...] = ()
    compute_pids: tuple[int, ...] = ()  # in exclusive-process mode, the process that has the GPU's one context
    video_utilization: int | None = None  # percent, of the busier of its video encoder and decoder


class Device(NamedTuple):
    """A GPU, or a partition of one. Fields that `Gpu` also has mean what they do there."""

    pci: str | None  # None if the runtime counts a GPU at this index, but its address cannot be read
    state: str = OK
    problem: str | None = None
    partition: int | None = None
    model: str | None = None
    memory: int | None = None
    uuid: str | None = None
    alias: str | None = None  # another name that a mask may give it
    profile: str | None = None
    device_files: tuple[str, ...] = ()
    linked_cards: tuple[str, ...] = ()  # its peers, by PCI address
    inferred: bool = False  # its place in the order is a guess
    use: GpuUsage | None = None
    shares_host_memory: bool | None = None  # None if the driver does not tell, and the GPU's model decides
    exclusive_process: bool = False
    needs_reset: bool | None = None  # its card shows a fault that a reset clears; None if the driver does not tell


class CardError(NamedTuple):
    """The last error of one kind on a card, where the driver cannot tell if it was repaired. See error_record.py."""

    pci: str
    source: str  # `xid`, or the name of an error counter
    mark: str  # changes with each new error: the count, or the place in the kernel's log
    problem: str | None  # None if the source shows that the card is sound: a count of 0, or a reset in the log


class UnusedCard(NamedTuple):
    """A card that is on the bus and that the runtime is not expected to count, such as one bound to vfio-pci."""

    pci: str
    why: str


class DriverReport(NamedTuple):
    """One driver's report of its GPUs, or of why it could not be queried."""

    vendor: str
    listed: tuple[Device, ...] = ()  # in the runtime's order
    unlisted: tuple[Device, ...] = ()  # known to the kernel, and not listed by the runtime
    unused: tuple[UnusedCard, ...] = ()
    bus: tuple[str, ...] = ()  # every card of this vendor on the PCI bus; empty if sysfs does not show them
    uuid_only: bool = False  # a position in `listed` may not be the runtime's index, so masks must name UUIDs
    version: str | None = None  # the driver's
    failure: str | None = None  # set if the driver is there but failed; it completes "the nvidia driver ..."
    graphics: tuple[str, ...] = ()  # a processor's own graphics that the runtime counts, by PCI address
    errors: tuple[CardError, ...] = ()  # `query_drivers` turns them into the devices' states

    def to_json(self) -> str:
        """Return the report as nested JSON lists."""
        return json.dumps(self)

    @classmethod
    def from_json(cls, text: bytes) -> DriverReport:
        """Read what `to_json` wrote. Raise ValueError if it is not JSON."""
        return cls.from_list(json.loads(text))

    @classmethod
    def from_list(cls, data: list[Any]) -> DriverReport:
        """Rebuild a report from the nested lists that JSON made of it."""
        report = cls(*data)
        return report._replace(
            listed=tuple(_device_from_list(fields) for fields in report.listed),
            unlisted=tuple(_device_from_list(fields) for fields in report.unlisted),
            unused=tuple(UnusedCard(*fields) for fields in report.unused),
            bus=tuple(report.bus),
            graphics=tuple(report.graphics),
            errors=tuple(CardError(*fields) for fields in report.errors),
        )


def _device_from_list(fields: Any) -> Device:
    device = Device(*fields)
    return device._replace(
        device_files=tuple(device.device_files),
        linked_cards=tuple(device.linked_cards),
        use=_usage_from_list(device.use) if device.use else None,
    )


def _usage_from_list(fields: Any) -> GpuUsage:
    usage = GpuUsage(*fields)
    processes = tuple(Process(*process) for process in usage.processes)
    return usage._replace(processes=processes, compute_pids=tuple(usage.compute_pids))
