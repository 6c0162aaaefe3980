"""Query NVML, NVIDIA's management library, through nvidia-ml-py. No call here changes a card."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import pynvml

from rverify.topology import mig, shared_memory
from rverify.topology.drivers import kernel, nvidia_kernel, nvml_health, xids
from rverify.topology.drivers.nvidia_kernel import InstanceIds
from rverify.topology.drivers.report import Device, DriverReport, GpuUsage, Process, UnusedCard
from rverify.topology.drivers.states import HIDDEN, LOST, OK, REFUSED, UNHEALTHY, VERSION_MISMATCH

Handle = Any
"""NVML's opaque handle of a card, a MIG instance or an event set."""

_MAX_LINKS = 18
_MAX_EVENTS = 64
_NVSWITCH = "switch"  # stands for the PCI address of a link's far end
_PROCESS_LISTS = (
    "nvmlDeviceGetComputeRunningProcesses",
    "nvmlDeviceGetGraphicsRunningProcesses",
    "nvmlDeviceGetMPSComputeRunningProcesses",
)
_VIDEO_ENGINES = ("nvmlDeviceGetEncoderUtilization", "nvmlDeviceGetDecoderUtilization")
_BROKEN_CARD_ERRORS = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
_NOT_READY = 27  # NVML_ERROR_NOT_READY, which older bindings lack
# When NVML does not start with one of these, another process, or a later try, may well get through.
_INCONCLUSIVE_ERRORS = (
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_OPERATING_SYSTEM,
    pynvml.NVML_ERROR_MEMORY,
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    _NOT_READY,
)


def query() -> DriverReport | None:
    """Return a report of the GPUs that NVML lists, or None if the kernel module is not loaded."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_DRIVER_NOT_LOADED:
            return None
        return DriverReport("nvidia", failure=_start_failure(error))
    event_set = _call("nvmlEventSetCreate")
    cards = [_Card(index, event_set) for index in range(count)]
    events = _fatal_xids(event_set) if event_set else {}

    listed = []
    unused = []
    for_xids = []
    for card in cards:
        listed += card.devices(cards)
        if card.device.pci:
            for_xids.append(xids.Card(card.device.pci, events.get(card.device.pci), card.health.recovery_action))
        if card.is_in_mig_mode and not card.instances and card.device.pci:
            unused.append(UnusedCard(card.device.pci, "it is in MIG mode and has no instances"))

    # CUDA is told to count in PCI order, so NVML's indexes serve in a mask only if they are in that order.
    addresses = [card.device.pci for card in cards if card.device.pci]
    is_in_pci_order = addresses == sorted(addresses, key=kernel.address_order)
    return DriverReport(
        "nvidia",
        tuple(listed),
        unused=tuple(unused),
        uuid_only=any(card.is_in_mig_mode for card in cards) or not is_in_pci_order,
        version=_call("nvmlSystemGetDriverVersion"),
        errors=tuple(xids.card_errors(for_xids)),
    )


def _start_failure(error: Any) -> str:
    """Return the `DriverReport.failure` for an error with which NVML did not start."""
    if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        return VERSION_MISMATCH
    if error.value in _INCONCLUSIVE_ERRORS:
        return f"could not be asked: {error}"
    return f"{REFUSED}: {error}"


class _Card:
    """The card that NVML has at one index. The constructor reads all of its facts."""

    def __init__(self, index: int, event_set: Handle) -> None:
        self.device = Device(None)
        self.health = nvml_health.CardHealth()
        self.is_in_mig_mode = False
        self.instances: list[Device] = []
        self.link_ends: set[str] = set()
        try:
            self._read(pynvml.nvmlDeviceGetHandleByIndex(index), event_set)
        except pynvml.NVMLError as error:
            self.device = _after_error(self.device, error)

    def devices(self, cards: Sequence[_Card]) -> list[Device]:
        """Return the card itself, or its MIG instances, which share its health."""
        card = self.device._replace(needs_reset=self.health.needs_reset)
        if not self.is_in_mig_mode:
            peers = (other.device.pci for other in cards if other is not self and self._is_linked_to(other))
            return [card._replace(linked_cards=tuple(filter(None, peers)))]
        instances = [instance._replace(needs_reset=card.needs_reset) for instance in self.instances]
        if card.state == OK:
            return instances
        return [instance._replace(state=card.state, problem=card.problem) for instance in instances]

    def _is_linked_to(self, other: _Card) -> bool:
        if other.is_in_mig_mode:
            return False
        are_both_on_a_switch = _NVSWITCH in self.link_ends and _NVSWITCH in other.link_ends
        return are_both_on_a_switch or other.device.pci in self.link_ends

    def _read(self, handle: Handle, event_set: Handle) -> None:
        """Fill in `device` step by step, so that what was read is kept if the card fails half-way."""
        self.device = Device(_own_address(handle))
        minor = _call("nvmlDeviceGetMinorNumber", handle)
        self.device = self.device._replace(
            model=_call("nvmlDeviceGetName", handle),
            uuid=_call("nvmlDeviceGetUUID", handle),
            device_files=() if minor is None else mig.device_files(minor),
        )
        if event_set:
            _call("nvmlDeviceRegisterEvents", handle, pynvml.nvmlEventTypeXidCriticalError, event_set)
        mig_modes = _call("nvmlDeviceGetMigMode", handle)  # the current one, and the pending one
        if mig_modes and mig_modes[0] == pynvml.NVML_DEVICE_MIG_ENABLE:
            self.instances = _mig_instances(handle, self.device, minor)
            self.is_in_mig_mode = True
        else:
            self.device = _with_memory_and_usage(handle, self.device)
            self.link_ends = set(_link_ends(handle))
        self.device = nvml_health.with_compute_mode(_call, handle, self.device)
        self.health = nvml_health.read_health(_call, handle, self.is_in_mig_mode)
        if problem := self.health.problem(self.device.pci):
            self.device = self.device._replace(state=UNHEALTHY, problem=problem)


def _call(function: str, *arguments: object, **options: object) -> Any:
    """Call NVML, and return None where the card, the driver or this user's rights do not allow that call.

    An error that means that the card is broken is raised.
    """
    try:
        return getattr(pynvml, function)(*arguments, **options)
    except pynvml.NVMLError as error:
        if error.value in _BROKEN_CARD_ERRORS:
            raise
    except pynvml.NVMLLibraryMismatchError:
        pass  # the driver is older than this call
    except UnicodeDecodeError:
        pass  # under WSL2, driver 555 gives rubbish for a name
    return None


def _after_error(device: Device, error: Any) -> Device:
    """Return the device in the state that an error from NVML shows it to be in."""
    device = device._replace(use=None)
    if error.value == pynvml.NVML_ERROR_NO_PERMISSION:
        return device._replace(state=HIDDEN, problem=None)
    if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
        return device._replace(state=LOST, problem="the driver says that it has fallen off the bus")
    if error.value == pynvml.NVML_ERROR_RESET_REQUIRED:
        return device._replace(state=UNHEALTHY, problem="the driver says that it needs a reset")
    return device._replace(state=LOST, problem=f"the driver cannot reach it: {error}")


def _own_address(handle: Handle) -> str | None:
    """Return a card's PCI address, or None if it has none, as a Jetson's GPU."""
    try:
        address = _pci_address(pynvml.nvmlDeviceGetPciInfo(handle))
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            return None
        raise
    return None if address == "0000:00:00.0" else address  # that is the host bridge


def _pci_address(info: Any) -> str:
    """Return an address as the kernel spells it, with a domain of four digits. NVML pads that to eight."""
    bus_id = info.busId.decode() if isinstance(info.busId, bytes) else info.busId
    domain, _, rest = bus_id.lower().partition(":")
    return f"{int(domain, 16):04x}:{rest}" if rest else f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def _with_memory_and_usage(handle: Handle, device: Device) -> Device:
    # Version 1 of this call counts what the driver reserves for itself as used, so it is the second choice.
    memory = _call("nvmlDeviceGetMemoryInfo", handle, version=pynvml.nvmlMemory_v2)
    memory = memory or _call("nvmlDeviceGetMemoryInfo", handle)
    rates = _call("nvmlDeviceGetUtilizationRates", handle)
    processes = _processes(handle)
    total = memory.total if memory else None
    used = memory.used if memory else None
    if shared_memory.is_model_without_memory("nvidia", device.model) or (used and nvidia_kernel.is_numa_node(device)):
        # The kernel manages its memory, so any figure of NVML's includes the page cache, which gives way to any job.
        used = sum(process.memory or 0 for process in processes)
    use = GpuUsage(used, rates.gpu if rates else None, processes, video_utilization=_video_utilization(handle))
    return device._replace(memory=total or None, use=use)


def _video_utilization(handle: Handle) -> int | None:
    """Return how busy NVENC or NVDEC is. NVML's figure for the GPU counts only kernels, and an encoder may run none."""
    answers = (_call(function, handle) for function in _VIDEO_ENGINES)
    return max((percent for percent, _sampling_period in filter(None, answers)), default=None)


def _processes(handle: Handle) -> tuple[Process, ...]:
    """Return each process on a GPU once, though it may be in several of NVML's lists."""
    by_pid = {}
    for function in _PROCESS_LISTS:
        for entry in _call(function, handle) or ():
            by_pid[entry.pid] = Process(entry.pid, entry.usedGpuMemory)
    return tuple(by_pid.values())


def _mig_instances(handle: Handle, card: Device, minor: int | None) -> list[Device]:
    """Return a card's MIG instances in the order of their ids. Those that a device cgroup hides keep their places."""
    handles = _instance_handles(handle)
    all_ids = set(handles)
    if minor is not None:
        all_ids.update(nvidia_kernel.mig_instances(minor))
    instances = []
    for partition, ids in enumerate(sorted(all_ids)):
        files = () if minor is None else nvidia_kernel.instance_files(minor, ids)
        alias = f"MIG-{card.uuid}/{ids.gpu_instance}/{ids.compute_instance}" if card.uuid else None
        device = Device(card.pci, HIDDEN, partition=partition, model=card.model, alias=alias, device_files=files)
        if ids in handles:
            uuid = _call("nvmlDeviceGetUUID", handles[ids])
            name = _call("nvmlDeviceGetName", handles[ids])
            device = device._replace(state=OK, uuid=uuid or alias, profile=mig.profile_in(name or ""))
            device = _with_memory_and_usage(handles[ids], device)
            device = nvml_health.with_compute_mode(_call, handles[ids], device)
        instances.append(device)
    return _with_use_counted_once(instances, sorted(all_ids))


def _with_use_counted_once(instances: Sequence[Device], ids: Sequence[InstanceIds]) -> list[Device]:
    """Divide each GPU instance's used memory among its compute instances, for each of which NVML gives all of it.

    Each keeps what its own processes hold. The first also gets what no process accounts for.
    """
    uses_by_gpu_instance: dict[int, dict[int, GpuUsage]] = {}  # the inner keys are positions in `instances`
    for position, device in enumerate(instances):
        if device.use:
            uses_by_gpu_instance.setdefault(ids[position].gpu_instance, {})[position] = device.use
    divided = list(instances)
    for uses in uses_by_gpu_instance.values():
        first, *others = uses
        rest = uses[first].memory
        if rest is None:
            continue
        for position in others:
            held = sum(process.memory or 0 for process in uses[position].processes)
            divided[position] = instances[position]._replace(use=uses[position]._replace(memory=held))
            rest -= held
        divided[first] = instances[first]._replace(use=uses[first]._replace(memory=max(rest, 0)))
    return divided


def _instance_handles(card: Handle) -> dict[InstanceIds, Handle]:
    """Return the handles of the MIG instances that this process may use."""
    handles = {}
    for index in range(_call("nvmlDeviceGetMaxMigDeviceCount", card) or 0):
        if handle := _call("nvmlDeviceGetMigDeviceHandleByIndex", card, index):
            ids = InstanceIds(pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle))
            handles[ids] = handle
    return handles


def _link_ends(handle: Handle) -> Iterator[str]:
    """Yield the far end of each active NVLink: a PCI address, or `_NVSWITCH`."""
    for link in range(_MAX_LINKS):
        is_active = _call("nvmlDeviceGetNvLinkState", handle, link)
        if is_active is None:  # the card has no more links
            return
        if not is_active:
            continue
        if _call("nvmlDeviceGetNvLinkRemoteDeviceType", handle, link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
            yield _NVSWITCH
        elif remote := _call("nvmlDeviceGetNvLinkRemotePciInfo", handle, link):
            yield _pci_address(remote)


def _fatal_xids(event_set: Handle) -> dict[str | None, int]:
    """Return the fatal Xid errors that came while the cards were read, by PCI address."""
    found: dict[str | None, int] = {}
    for _ in range(_MAX_EVENTS):
        try:
            event = pynvml.nvmlEventSetWait(event_set, 0)
            if event.eventData in xids.FATAL_XIDS:
                found[_pci_address(pynvml.nvmlDeviceGetPciInfo(event.device))] = event.eventData
        except pynvml.NVMLError:
            break  # there are no more events, or the card is lost, which `_Card` reports
    return found
