"""Write and read the text in the name of a job's socket. It is a JSON list, and grows when the job starts:

    while it waits       submitted
    once it runs, also   GPU ids, sessions on each, GPU memory, cores, host memory, counted resources, job type
    on a real machine    machine, allocation, parent's mark, own mark, pid, seconds waited, and for each GPU:
                         [PCI address, partition, checksum of the UUID, limit of sessions]

For example, `[1700000000,[2],[3],0,"",0,[],null]` holds 3 sessions of GPU 2 of a made-up node. The second line lets the
job's own ledger recover it. The third lets other state directories, whose GPU ids may differ, keep off its cards.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from rverify.base.limits import MAX_DEVICE_ID
from rverify.local.liveness.sockets import SocketEntry
from rverify.local.machine.holdings import GpuPart, Holding, Location, card_of
from rverify.local.store.checks import NoneType, checked, checked_count
from rverify.local.system.pid_namespace import own_namespace
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.identity import Card
from rverify.placement.model.job import Job
from rverify.rspec.idset import IdSet

_MAX_SESSIONS = 1 << 40
_PID_LIMIT = 1 << 22  # no pid of Linux reaches this
_GARBLED = (ValueError, LookupError, TypeError, RecursionError)


def socket_text(job: Job) -> str:
    """Return the text for a job that waits, or that runs on a made-up node."""
    return _encode(_own_fields(job))


def socket_text_on_machine(job: Job, node_type: NodeType, location: Location, mark: int) -> str:
    """Return the text for a job that runs on a real machine."""
    cards = []
    for gpu_id in job.grants[0].gpus:
        gpu = node_type.gpus[node_type.index_of[gpu_id]]
        card = card_of(gpu.gpu)
        cards.append([card.pci, card.partition, card.uuid, gpu.limit])
    waited = max(int((job.start or 0) - int(job.submitted)), 0)
    return _encode([*_own_fields(job), *location, mark, _own_pid_field(), waited, cards])


def read_submit_time(entry: SocketEntry) -> float | None:
    """Return when a socket's job was submitted, or None if the text is garbled."""
    try:
        return float(checked_count(json.loads(entry.text)[0]))
    except _GARBLED:
        return None


@lru_cache(maxsize=1024)
def read_holding(entry: SocketEntry) -> Holding | None:
    """Return what a socket's job holds, or None if the job waits or the text is garbled."""
    try:
        return _parse(entry, json.loads(entry.text))
    except _GARBLED:
        return None


def holdings_on_machine(entries: Iterable[SocketEntry], machine: str, own_key: str) -> list[Holding]:
    """Return what the genuine sockets hold on a machine. Return nothing if all are of the directory with `own_key`."""
    on_machine = {}
    for entry in entries:
        holding = read_holding(entry)
        if holding and holding.location and holding.location.machine == machine:
            on_machine[entry] = holding
    if all(entry.directory_key == own_key for entry in on_machine):
        return []  # the usual case, which is spared the check of each socket's owner
    return [holding for entry, holding in on_machine.items() if entry.is_genuine]


def _own_fields(job: Job) -> list[object]:
    fields: list[object] = [int(job.submitted)]
    for grant in job.grants:
        sessions = [share.sessions or 0 for share in grant.shares]
        gpu_memory = max((share.memory or 0 for share in grant.shares), default=0)
        need = grant.need
        fields += [grant.gpus, sessions, gpu_memory, str(grant.cores), need.memory, need.resources, need.type]
    return fields


def _own_pid_field() -> int:
    """Return this process's pid, with the number of its PID namespace in the bits above it."""
    return (own_namespace() or 0) * _PID_LIMIT + os.getpid()


def _read_pid_field(field: object) -> int:
    """Return the pid that `_own_pid_field` wrote, or 0 if it would mean another process in this namespace."""
    namespace, pid = divmod(checked_count(field), _PID_LIMIT)
    return pid if namespace in (0, own_namespace()) else 0


def _encode(fields: list[object]) -> str:
    return json.dumps(fields, separators=(",", ":"))


def _parse(entry: SocketEntry, fields: list[Any]) -> Holding:
    submitted, gpu_ids, sessions, gpu_memory, cores, memory, resources, job_type, *machine_fields = fields
    gpus = tuple(
        GpuPart(Card(checked_count(gpu_id)), checked_count(count, 0, _MAX_SESSIONS))
        for gpu_id, count in zip(gpu_ids, sessions)
    )
    amounts = {checked(name, str): checked_count(amount) for name, amount in resources}
    holding = Holding(
        directory_key=entry.directory_key,
        uid=entry.uid,
        job_id=entry.job_id,
        submitted=checked_count(submitted),
        start=submitted,
        gpus=gpus,
        gpu_memory=checked_count(gpu_memory),
        cores=IdSet.coerce(checked(cores, str), MAX_DEVICE_ID),
        memory=checked_count(memory),
        resources=tuple(sorted(amounts.items())),
        job_type=checked(job_type, str, NoneType),
    )
    return _with_machine_fields(holding, machine_fields) if machine_fields else holding


def _with_machine_fields(holding: Holding, fields: list[Any]) -> Holding:
    machine, allocation, parent, mark, pid, waited, cards = fields
    gpus = []
    for part, (pci, partition, uuid, limit) in zip(holding.gpus, cards):
        card = Card(
            part.card.id, checked(pci, str, NoneType), checked(partition, int, NoneType), checked(uuid, str, NoneType)
        )
        gpus.append(GpuPart(card, part.sessions, checked_count(limit, 1)))
    return holding._replace(
        start=holding.submitted + checked_count(waited),
        gpus=tuple(gpus),
        location=Location(checked(machine, str), checked(allocation, str, NoneType), checked(parent, int, NoneType)),
        mark=checked_count(mark),
        pid=_read_pid_field(pid),
    )
