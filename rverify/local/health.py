"""The drivers' word on the GPUs of a ledger."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import RverifyError
from rverify.local.ledger import Ledger
from rverify.topology.drivers import processes
from rverify.topology.drivers.answer import Answer
from rverify.topology.drivers.readings import is_this_machine, read_gpus
from rverify.topology.drivers.usage import Account, account, tenants
from rverify.topology.model import Topology

_ANY_JOB = "any"
_LAUNCHERS = ("flux-shell", "slurmstepd", "rverify")


class OutsideView(NamedTuple):
    records: Mapping[str, Topology]  # the node as the ledger remembers it, by the ledger's path
    accounts: Mapping[int, Account]


def look_from_outside(state_dir: Path, node: Topology, answers: Sequence[Answer]) -> OutsideView:
    """For `doctor`, to which a job of any ledger or resource manager accounts for a process."""
    records = {}
    with contextlib.suppress(RverifyError, OSError):  # there may be no ledger
        remembered = Ledger(state_dir).remembered_node()
        if remembered and is_this_machine(remembered[0], answers):
            records[str(state_dir)] = remembered[0]
    accounts = {}
    for gpu, device in read_gpus(node, answers).items():
        if device.use:
            on_gpu = tenants(device.use, _any_job)
            booked = {_ANY_JOB: 0} if any(tenant.jobs for tenant in on_gpu) else {}
            accounts[gpu] = account(device.use.memory, on_gpu, booked)
    return OutsideView(records, accounts)


def _any_job(pid: int) -> Iterator[str]:
    if any(processes.name(each) in _LAUNCHERS for each in processes.lineage(pid)):
        yield _ANY_JOB
