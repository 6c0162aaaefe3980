"""Judge from NVML whether a program can use a card. A question that NVML will not answer shows no fault."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import pynvml

from rverify.base.text import plural
from rverify.topology.drivers.report import Device
from rverify.topology.drivers.states import JOINING_FABRIC, OK, PROHIBITED, UNHEALTHY, with_cure
from rverify.topology.drivers.xids import RECOVERY_ACTIONS

Call = Callable[..., Any]
"""Calls the function of NVML with this name, and returns None where the call is not supported or not allowed."""

_RECOVERY_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack
_JOINING_STATES = (pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED, pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS)
_HARMLESS_FABRIC_STATUSES = (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION)


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t. nvidia-ml-py's own has the wrong layout up to release 13.580, and reads every state as 0."""

    _fields_ = (
        ("cluster_uuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_uint),
        ("clique_id", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


class _FabricInfoV2(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t, which has the same fields between two more."""

    _fields_ = (("version", ctypes.c_uint), ("info", _FabricInfo), ("health_mask", ctypes.c_uint))


class CardHealth(NamedTuple):
    """What NVML says of a card's health. A fact that it does not give is None."""

    ecc_errors: int | None = None  # uncorrectable, since its last reset and not of its whole life
    remap_pending: bool | None = None  # of a row of memory or, before Ampere, of a page
    remap_failed: bool | None = None
    recovery_action: int | None = None
    fabric_problem: str | None = None

    @property
    def needs_reset(self) -> bool | None:
        """Return whether the card shows a fault that a reset clears, or None if NVML does not tell."""
        if self.ecc_errors or self.remap_pending or self.recovery_action in RECOVERY_ACTIONS:
            return True
        has_answered = any(fact is not None for fact in (self.ecc_errors, self.remap_pending, self.recovery_action))
        return False if has_answered else None

    def problem(self, pci: str | None) -> str | None:
        """Return why the card at this address is unhealthy, or None."""
        if self.ecc_errors:
            return f"it has had {plural(self.ecc_errors, 'uncorrectable ECC error')} since its last reset"
        if self.remap_failed:
            return "it could not remap a bad row of memory"
        if self.recovery_action in RECOVERY_ACTIONS:
            return f"the driver says that it needs {RECOVERY_ACTIONS[self.recovery_action]}"
        if self.remap_pending:
            return with_cure("a remap of bad memory is pending", f"reset it (nvidia-smi -r -i {pci}) or reboot")
        return self.fabric_problem


def read_health(call: Call, card: Any, is_in_mig_mode: bool) -> CardHealth:
    """Ask NVML about the card with this handle."""
    ecc_errors = call(
        "nvmlDeviceGetTotalEccErrors", card, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    )
    health = CardHealth(ecc_errors, recovery_action=_recovery_action(call, card))
    if rows := call("nvmlDeviceGetRemappedRows", card):
        _correctable, _uncorrectable, pending, failed = rows
        health = health._replace(remap_pending=bool(pending), remap_failed=bool(failed))
    if not health.remap_pending and call("nvmlDeviceGetRetiredPagesPendingStatus", card):
        health = health._replace(remap_pending=True)
    if is_in_mig_mode:  # MIG instances use no NVLink, and the driver stops trying to join the fabric
        return health
    return health._replace(fabric_problem=_fabric_problem(call, card))


def with_compute_mode(call: Call, handle: Any, device: Device) -> Device:
    """Return a card or a MIG instance with what follows from its compute mode. Its usage must have been read."""
    mode = call("nvmlDeviceGetComputeMode", handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED and device.state == OK:
        cure = f"set the mode as root (nvidia-smi -i {device.pci} -c DEFAULT)"
        return device._replace(state=UNHEALTHY, problem=with_cure(PROHIBITED, cure))
    if mode not in (pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, pynvml.NVML_COMPUTEMODE_EXCLUSIVE_THREAD):
        return device
    # A display server or another graphics process does not take the card's one context.
    pids = tuple(process.pid for process in call("nvmlDeviceGetComputeRunningProcesses", handle) or ())
    use = device.use._replace(compute_pids=pids) if device.use else None
    return device._replace(exclusive_process=True, use=use)


def _recovery_action(call: Call, card: Any) -> int | None:
    for field in call("nvmlDeviceGetFieldValues", card, [_RECOVERY_FIELD]) or ():
        if field.nvmlReturn == pynvml.NVML_SUCCESS:
            return int(field.value.uiVal)
    return None


def _fabric_problem(call: Call, card: Any) -> str | None:
    """Return why the card is not in its NVLink fabric, without which CUDA does not start. None if it has no fabric."""
    info = _fabric_info(call, card)
    if info is None:
        return None
    if info.state in _JOINING_STATES:
        cure = "wait if the node has just booted, or else start nvidia-fabricmanager and read its log"
        return with_cure(JOINING_FABRIC, cure)
    if info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status not in _HARMLESS_FABRIC_STATUSES:
        cure = "read the log of nvidia-fabricmanager, then reset the GPUs and restart it, or reboot"
        return with_cure(f"it failed to join its NVLink fabric: {pynvml.NVMLError(info.status)}", cure)
    return None


def _fabric_info(call: Call, card: Any) -> Any:
    """Return the card's `_FabricInfo`, or None. Drivers before 550 lack the first call, and CUDA 14 drops the other."""
    versioned = _FabricInfoV2(version=pynvml.nvmlGpuFabricInfo_v2)
    if call("nvmlDeviceGetGpuFabricInfoV", card, ctypes.byref(versioned)) is not None:
        return versioned.info
    info = _FabricInfo()
    is_in_bindings = hasattr(pynvml, "nvmlDeviceGetGpuFabricInfo")
    if is_in_bindings and call("nvmlDeviceGetGpuFabricInfo", card, ctypes.byref(info)) is not None:
        return info
    return None
