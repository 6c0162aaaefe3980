"""From a topology and a policy to gres.conf, and to what of the policy Slurm cannot do."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import named_ids
from rverify.placement.allocate.nodes import Kind, Node, Slot
from rverify.placement.allocate.pool import Pool
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.config.conf import ID_COMMENT
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu, Topology

_FLAGS = {"nvidia": "nvidia_gpu_env", "amd": "amd_gpu_env", "intel": "intel_gpu_env"}
_FIRST_RENDER_NODE = 128


class GresConf(NamedTuple):
    """The lines of three files, and the warnings."""

    gres_conf: list[str]
    slurm_conf: list[str]
    cgroup_conf: list[str]
    warnings: list[str]

    def text(self) -> str:
        notes = [("slurm.conf", self.slurm_conf), ("cgroup.conf", self.cgroup_conf)]
        comments = [line for name, lines in notes for line in (f"# {name} needs:", *(f"#   {each}" for each in lines))]
        return "".join(f"{line}\n" for line in (*comments, *self.gres_conf))


def kind_of(topology: Topology, policy: Policy, host: str) -> Kind:
    return Pool([Node(0, host, topology)], policy).index.kinds[0]


def in_preference_order(kind: Kind) -> list[Slot]:
    return sorted((slot for slot in kind.slots if slot.enabled), key=lambda slot: (-slot.priority, slot.gpu.id))


def gres_conf(
    kind: Kind, hosts: str | None, *, numa_as_socket: bool = False, files: Mapping[int, Path] | None = None
) -> GresConf:
    """`files` are the driver's own records. Without them, each file is named after its GPU's number."""
    topology, files = kind.topology, files or {}
    by_file: dict[str, Slot] = {}
    for slot in in_preference_order(kind):
        by_file.setdefault(str(files.get(slot.gpu.id) or _usual_file(slot.gpu)), slot)
    slots = list(by_file.values())
    if not slots:
        raise InputError("there is no GPU to list" + "; the topology has no I/O devices" * (not topology.has_io))
    sockets = _sockets(topology, numa_as_socket)
    cores = {slot.gpu.id: IdSet.union(socket for socket in sockets if socket & slot.gpu.cores) for slot in slots}
    prefix, shared = f"NodeName={hosts} " if hosts else "", any(slot.limit > 1 for slot in slots)
    lines = [
        f"{prefix}Name=gpu Type={_type(slot.gpu)} File={file}{_details(slot, slots, cores[slot.gpu.id])}"
        f"  # {ID_COMMENT} {slot.gpu.id}"
        for file, slot in by_file.items()
    ]
    lines += [f"{prefix}Name=shard File={file} Count={slot.limit}" for file, slot in by_file.items() if shared]
    gres = [f"gpu:{name}:{count}" for name, count in Counter(_type(slot.gpu) for slot in slots).items()]
    gres += [f"shard:{sum(slot.limit for slot in slots)}"] * shared
    balances = shared and kind.policy.mode == "load"
    slurm = [
        "GresTypes=gpu,shard" if shared else "GresTypes=gpu",
        "SelectType=select/cons_tres",
        *["SelectTypeParameters=CR_Core,LL_SHARED_GRES"] * balances,
        "TaskPlugin=task/cgroup,task/affinity",
        *["SlurmdParameters=numa_node_as_socket"] * numa_as_socket,
        f"NodeName={hosts or _safe(topology.host or 'HOSTS')}{_shape(topology, sockets)} Gres={','.join(gres)}",
    ]
    warnings = [
        *_about_devices(kind, slots, files),
        *_about_order(kind, slots, cores, shared),
        *_about_policy(kind, slots),
    ]
    return GresConf(lines, slurm, ["ConstrainDevices=yes"], warnings)


def _sockets(topology: Topology, numa_as_socket: bool) -> list[IdSet]:
    members: dict[int | None, list[int]] = {}
    for core in topology.cores:
        members.setdefault(core.numa if numa_as_socket else core.package, []).append(core.id)
    return [IdSet(cores) for cores in members.values()]


def _shape(topology: Topology, sockets: Sequence[IdSet]) -> str:
    if len({len(socket) for socket in sockets}) != 1:
        return ""
    return f" Sockets={len(sockets)} CoresPerSocket={len(sockets[0])} ThreadsPerCore={len(topology.cores[0].pus)}"


def _details(slot: Slot, slots: Sequence[Slot], cores: IdSet) -> str:
    gpu, words = slot.gpu, [f"Cores={cores}"] if cores else []
    if any(other.gpu.id in each.gpu.peers for each in slots for other in slots):
        words.append(
            "Links=" + ",".join("-1" if other is slot else str(int(other.gpu.id in gpu.peers)) for other in slots)
        )
    if gpu.vendor in _FLAGS:  # Slurm's default sets every vendor's mask, and AMD's then stack
        words.append(
            "Flags=" + ",".join(sorted({_FLAGS[each.gpu.vendor] for each in slots if each.gpu.vendor in _FLAGS}))
        )
    return "".join(f" {word}" for word in words)


def _usual_file(gpu: Gpu) -> str:
    if gpu.vendor == "nvidia":
        return f"/dev/nvidia{gpu.index}"
    return f"/dev/dri/{gpu.render_node or f'renderD{_FIRST_RENDER_NODE + gpu.id}'}"


def _type(gpu: Gpu) -> str:
    name = re.sub(r"[^a-z0-9]+", "_", (gpu.model or "").lower()).strip("_")[:60].rstrip("_") or gpu.vendor
    return name if name[0].isalpha() else f"{gpu.vendor}_{name}"


def _safe(host: str) -> str:
    return re.sub(r"[^A-Za-z0-9._-]", "_", host)


def _about_devices(kind: Kind, slots: Sequence[Slot], files: Mapping[int, Path]) -> Iterator[str]:
    guessed = IdSet(
        s.gpu.id for s in slots if s.gpu.id not in files and (s.gpu.vendor == "nvidia" or not s.gpu.render_node)
    )
    if guessed:
        yield f"File= is a guess for {named_ids('GPU', guessed)}. Run this on the node, with no XML, to ask the driver"
    merged = IdSet(slot.gpu.id for slot in kind.slots if slot.enabled) - IdSet(slot.gpu.id for slot in slots)
    if merged:
        yield f"{named_ids('GPU', merged)} left out: partitions that share a device file are one GPU to Slurm"
    unused = IdSet(slot.gpu.id for slot in kind.slots if not slot.enabled)
    if unused and unused.first < max(slot.gpu.id for slot in slots):
        yield f"Slurm does not hide {named_ids('GPU', unused)}, which it does not manage, and that shifts its masks"
    if len({slot.gpu.vendor for slot in slots}) > 1:
        yield "Slurm counts all vendors' GPUs in one mask, so on this mixed node only one GPU for each job is safe"


def _about_order(kind: Kind, slots: Sequence[Slot], cores: Mapping[int, IdSet], shared: bool) -> Iterator[str]:
    mode, priorities = kind.policy.mode, [slot.priority for slot in slots]
    if len(set(priorities)) > 1:
        yield "the GPU preference is the lines' order, which is safe only with ConstrainDevices=yes and no AutoDetect"
        if len(set(cores.values())) > 1:
            yield "the GPU preference holds only within a socket: Slurm puts a job's socket first"
        if shared and mode == "load":
            yield "in mode load the GPU preference only breaks ties; --mode priority fills GPUs in order"
    if shared and mode == "load":
        yield "mode load needs LL_SHARED_GRES, which Slurm has from 23.11"
    if shared and mode == "pack":
        yield "mode pack: Slurm fills GPUs in the order of the lines, not the fullest first"
    if shared and mode == "priority" and len(set(priorities)) < len(priorities):
        yield "GPUs of equal priority do not share the load: Slurm fills one after the other"


def _about_policy(kind: Kind, slots: Sequence[Slot]) -> Iterator[str]:
    policy, default = kind.policy, Policy()
    unmet = {
        "the node's max_sessions: Slurm has only the sum of the shards": kind.max_sessions,
        "GPU memory: Slurm does not count it": any(slot.memory != slot.gpu.memory for slot in slots),
        "job_types: use partitions or QOS": policy.job_types
        or kind.job_types is not None
        or any(s.job_types is not None for s in slots),
        "gpu_resources: a job can ask only for a Type": policy.gpu_resources,
        "weight: set Weight= by hand; in Slurm, lower goes first": kind.weight,
        "group and affinity: use Features=": kind.group or policy.affinity != default.affinity,
        f"resources ({', '.join(kind.resources)}): declare each as a GRES of its own": kind.resources,
        "queue: Slurm's own priorities order the queue": policy.data.get("queue"),
        "max_hca_per_gpu by itself: it needs the TaskProlog of `rverify slurm install`": policy.max_hca_per_gpu
        != "inf",
    }
    yield from (f"Slurm cannot honour {text}" for text, is_used in unmet.items() if is_used)
