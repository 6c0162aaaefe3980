"""Decide whether a GPU driver that gave no report is broken, so that its node must be drained.

The driver                                         Is broken
has a library and a kernel module that mismatch    at once
refuses to start for another reason                once the node has finished booting
has not loaded its kernel module                   likewise, if its library is installed
does not answer                                    likewise, the second time running
crashes, or cannot be asked                        never, since the fault may be rverify's
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import NamedTuple

from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.topology.drivers import kernel, nvidia
from rverify.topology.drivers.query import TIMEOUT_VARIABLE
from rverify.topology.drivers.report import DriverReport
from rverify.topology.drivers.states import NO_ANSWER, REFUSED, VERSION_MISMATCH
from rverify.topology.model import Gpu

_BOOT_SECONDS = 300  # for this long after a boot, a driver may still be loading
_FILE = "hangs"
_FIRST_WAIT = 1 / 3  # these two are parts of the hook's time limit
_SECOND_WAIT = 2 / 3


class DriverFailure(NamedTuple):
    """A driver that gave no report of its GPUs."""

    vendor: str
    cause: str  # completes "the nvidia driver ..."
    is_broken: bool  # otherwise the failure proves neither a fault nor health

    def __str__(self) -> str:
        return f"{driver_finding(self.vendor)} {self.cause}."


def driver_finding(vendor: str) -> str:
    """Return how a finding about this vendor's driver starts, in the log and in a drain's reason."""
    return f"driver-failed: the {vendor} driver"


def seconds_for_drivers(files: NodeFiles, hook_seconds: int) -> float:
    """Return how long to wait for the drivers. After a time-out it is longer, so that a slow one gets to answer."""
    part = _SECOND_WAIT if files.load_record(_FILE) else _FIRST_WAIT
    return round(hook_seconds * part, 1)


def driver_failures(
    reports: Sequence[DriverReport], offered: Sequence[Gpu], files: NodeFiles, asked_at: float
) -> list[DriverFailure]:
    """Return the failures of the drivers of the GPUs that Slurm offers. Call it with the node's files locked.

    `asked_at` is when the query for `reports` began, in seconds since 1970.
    """
    vendors = {gpu.vendor for gpu in offered}
    causes = {report.vendor: report.failure for report in reports if report.failure and report.vendor in vendors}
    uptime = _uptime()
    is_booting = uptime is not None and uptime < _BOOT_SECONDS
    hung = [vendor for vendor, cause in causes.items() if cause.startswith(NO_ANSWER) and not is_booting]
    hung_before = _note_hangs(files, hung, asked_at)

    failures = []
    for vendor, cause in causes.items():
        cause = cause.removesuffix(f" ({TIMEOUT_VARIABLE})")  # the hooks' scripts clear that variable
        if vendor in hung_before:
            failures.append(DriverFailure(vendor, f"{cause}, and not the time before either", is_broken=True))
        else:
            has_refused = cause == VERSION_MISMATCH or (cause.startswith(REFUSED) and not is_booting)
            failures.append(DriverFailure(vendor, cause, is_broken=has_refused))
    if all(report.vendor != "nvidia" for report in reports) and _lacks_nvidia_module(offered):
        has_booted = uptime is not None and not is_booting
        failures.append(DriverFailure("nvidia", "has not loaded its kernel module", is_broken=has_booted))
    return failures


def _note_hangs(files: NodeFiles, hung: Sequence[str], asked_at: float) -> list[str]:
    """Store when each of these vendors' drivers first timed out, and return those that had done so before `asked_at`.

    Hooks that were waiting at the same moment have seen one hang, not two.
    """
    stored = files.load_record(_FILE)
    first_timeouts = {}
    for vendor in hung:
        earlier = stored.get(vendor)
        first_timeouts[vendor] = earlier if isinstance(earlier, float) else time.time()
    if first_timeouts != stored:
        files.save_record(_FILE, first_timeouts)
    return [vendor for vendor in hung if first_timeouts[vendor] <= asked_at]


def _lacks_nvidia_module(offered: Sequence[Gpu]) -> bool:
    """Tell whether NVIDIA's library is installed and its module has not taken a card, as after a kernel upgrade.

    The other vendors' device files go with their modules, which the hooks report as `gpu-missing`.
    """
    addresses = {gpu.pci for gpu in offered if gpu.vendor == "nvidia"}
    if not addresses:
        return False
    cards = [card for card in kernel.gpu_cards(nvidia.PCI_VENDOR) if card.pci in addresses]
    return any(card.driver != "nvidia" for card in cards) and nvidia.uses_library()


def _uptime() -> float | None:
    """Return the seconds since the node booted, or None if the kernel does not tell."""
    try:
        return float((kernel.read_text("/proc/uptime") or "").partition(" ")[0])
    except ValueError:
        return None
