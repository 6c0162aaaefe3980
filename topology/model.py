"""The model of a node: its cores, GPUs and fabric NICs, and how near they are to one another."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.rspec.idset import IdSet
from rverify.topology.display import FIRST
from rverify.topology.drivers.states import FAULT_CODES, OFF_THE_BUS
from rverify.topology.drivers.states import GPU_STATES as GPU_STATES
from rverify.topology.drivers.states import HIDDEN as HIDDEN
from rverify.topology.drivers.states import LOST as LOST
from rverify.topology.drivers.states import OK as OK
from rverify.topology.drivers.states import UNHEALTHY as UNHEALTHY
from rverify.topology.faults import Fault
from rverify.topology.upgrade import merge_added_keys, upgraded, with_memory_marks

_FORMAT_VERSION = 4  # of `Topology.to_dict`; upgrade.py describes the earlier ones

# The fields of a GPU in which nodes of one type may differ.
_PER_NODE_FIELDS = frozenset(
    {"uuid", "alias", "device_files", "state", "problem", "stamped_address_index", "exclusive_process"}
)


class Core(NamedTuple):
    """A core. `id`, `package`, `numa` and `l3` are hwloc's logical indexes."""

    id: int
    pus: IdSet  # the operating system's CPU numbers, which restriction does not change
    package: int | None = None
    numa: int | None = None
    l3: int | None = None
    # Its path from the top of the tree, as one arbitrary number for each object on the way that has siblings. Cores
    # whose paths start alike share those ancestors.
    branch: tuple[int, ...] = ()


class Nic(NamedTuple):
    """An OpenFabrics or Slingshot network adapter."""

    name: str
    kind: str = "openfabrics"  # or "slingshot"
    pci: str | None = None
    port: int = 1  # the first active port
    up: bool = True  # false only if the dump says that no port is active
    fabric: str | None = None  # infiniband, ethernet, efa, omnipath or slingshot, if the dump tells
    iwarp: bool = False  # an Ethernet adapter that is made for iWARP, such as Intel's


@dataclass(frozen=True)
class Gpu:
    """A GPU, or a partition of one that a runtime offers as a device."""

    id: int  # node-wide, and the same at every depth of nesting
    index: int  # the number that its vendor's runtime gives it on the whole node
    vendor: str
    model: str | None = None
    memory: int | None = None  # bytes
    pci: str | None = None
    partition: int | None = None  # None unless it shares its PCI address
    uuid: str | None = None
    inferred: bool = False  # no runtime gave its index, so it comes from PCI order
    backend: str = "pci"  # the hwloc backend that numbered it: nvml, rsmi, ze, cuda, opencl or pci
    cores: IdSet = field(default_factory=IdSet)  # local cores
    core_rings: tuple[IdSet, ...] = ()  # ever wider sets of cores: the nearest first, all of them last
    package: int | None = None
    numa: int | None = None
    peers: IdSet = field(default_factory=IdSet)  # GPUs reached over NVLink, XGMI or Xe Link
    nics: tuple[str, ...] = ()  # the closest NICs
    nic_distances: tuple[tuple[str, int], ...] = ()  # every NIC's name and distance, closest first; the closest is at 0
    tiles: int = 0  # sub-devices of an Intel card in composite mode
    render_node: str | None = None  # such as renderD128, if the dump lists it
    profile: str | None = None  # a MIG profile such as 1g.5gb, or a partition mode such as CPX
    device_files: tuple[str, ...] = ()  # absolute paths; never guessed, so empty if the dump does not record them
    uuid_only: bool = False  # its index means nothing to the runtime, so a mask must name its UUID
    state: str = OK  # its health when the topology was taken; one of GPU_STATES
    problem: str | None = None  # why it is lost or unhealthy
    alias: str | None = None  # a MIG instance's older name, MIG-GPU-<its card's UUID>/<instance ids>
    from_driver: bool = False  # its driver described it, and not only hwloc, so its card's partitions are reliable
    display_only: bool = False  # a processor's graphics or a display card, on a node that has a compute card
    stamped_address_index: int | None = None  # `Topology.index_by_address`, as it was before restriction
    shares_host_memory: bool = False  # it allocates from the host's memory, as a GB10 or an MI300A does
    gpu_instance: int | None = None  # the lowest id among the MIG compute instances that share its memory, if any can
    exclusive_process: bool = False  # in exclusive-process mode, and no MPS daemon serves it: one process can use it

    @property
    def is_mig(self) -> bool:
        """Return whether this is a MIG instance. CUDA lets a process use one instance, and no other GPU with it."""
        if self.vendor != "nvidia":
            return False
        return bool(self.profile) or (self.uuid or self.alias or "").startswith("MIG-")

    @property
    def resource(self) -> str:
        """Return the name by which a job asks for this vendor's GPUs, such as `nvidia.com/gpu`."""
        return f"{self.vendor}.com/gpu"

    @property
    def identity(self) -> tuple[str, int | None]:
        """Return a key that survives renumbering: the card's PCI address (or else UUID), and the partition."""
        return (self.pci or self.uuid or f"{self.vendor}:{self.index}", self.partition)

    @property
    def trouble(self) -> str | None:
        """Return what is wrong with a lost or unhealthy GPU, as a sentence without its full stop, or else None."""
        if self.state not in (LOST, UNHEALTHY):
            return None
        return f"{self.describe()} is {self.state}: {self.problem or 'the driver gave no cause'}"

    @property
    def finding(self) -> str | None:
        """Return why no job may start on this GPU, as in `gpu-lost: GPU 1 (...) is lost: ...`, or else None."""
        trouble = self.trouble
        return f"{FAULT_CODES[self.state]}: {trouble}" if trouble else None

    def describe(self) -> str:
        """Return the GPU's name for a message, such as `GPU 1 (Tesla V100, 0004:05:00.0)`."""
        profile = self.profile if self.is_mig else None
        partition = None if self.partition is None else f"partition {self.partition}"
        details = (self.model or self.vendor, profile, self.pci, partition)
        return f"GPU {self.id} ({', '.join(filter(None, details))})"


@dataclass(frozen=True)
class Topology:
    """One node, or what a nested instance sees of it. GPUs are in id order and NICs in natural name order."""

    host: str | None
    cores: tuple[Core, ...]
    gpus: tuple[Gpu, ...] = ()
    nics: tuple[Nic, ...] = ()
    has_io: bool = True  # a dump made without I/O devices says nothing about GPUs
    stamped: bool = False  # restricted by rverify, so GPU ids are known to be the whole node's
    other_vendors: tuple[str, ...] = ()  # vendors that the whole node has, and of which restriction left no GPU
    memory: int | None = None  # bytes of host memory
    efficiency_cores: IdSet = field(default_factory=IdSet)  # of a hybrid CPU
    fabric: str | None = None  # the fabric that serves the whole node's GPUs, named as in `Nic.fabric`
    intel_graphics: str | None = None  # where the Intel GPUs' indexes count the processor's graphics: first or last
    # Reasons to distrust the list of GPUs, such as a driver that failed. They are never stored.
    doubts: tuple[Fault, ...] = field(default=(), compare=False)

    @property
    def core_ids(self) -> IdSet:
        """Return the ids of the cores, which always count from 0."""
        return IdSet(range(len(self.cores)))

    @cached_property
    def gpu_ids(self) -> IdSet:
        """Return the ids of the GPUs, which have gaps in a restricted topology."""
        return IdSet(gpu.id for gpu in self.gpus)

    @cached_property
    def _gpus_by_id(self) -> dict[int, Gpu]:
        return {gpu.id: gpu for gpu in self.gpus}

    @property
    def vendors(self) -> tuple[str, ...]:
        """Return the whole node's GPU vendors. A job's masks must hide the GPUs of those that it does not use."""
        return (*dict.fromkeys(gpu.vendor for gpu in self.gpus), *self.other_vendors)

    def has_lost(self, vendor: str) -> bool:
        """Return whether one of the vendor's GPUs is lost.

        A runtime may or may not count a lost card, so the indexes of the others are then uncertain.
        """
        return any(gpu.state == LOST and gpu.vendor == vendor for gpu in self.gpus)

    def index_by_address(self, gpu: Gpu) -> int | None:
        """Return the GPU's place among the whole node's GPUs of its vendor, by PCI address and then by partition.

        A lost card counts only if its driver still lists it. The result is None if the place is not known.
        """
        if self.stamped or not gpu.pci:
            return gpu.stamped_address_index
        listed = (other for other in self.gpus if other.state != LOST or other.problem == OFF_THE_BUS)
        addresses = [(other.pci or "", other.partition or 0) for other in listed if other.vendor == gpu.vendor]
        own_address = (gpu.pci, gpu.partition or 0)
        return sum(address < own_address for address in addresses)

    def gpu(self, gpu_id: int) -> Gpu:
        """Return the GPU with this id, or raise InputError."""
        if gpu_id not in self._gpus_by_id:
            present = f"GPUs {self.gpu_ids}" if self.gpus else "no GPUs"
            raise InputError(f"there is no GPU {gpu_id}: {self.host or 'the node'} has {present}")
        return self._gpus_by_id[gpu_id]

    def cores_by_distance(self, gpu_id: int) -> list[IdSet]:
        """Return ever wider sets of cores around a GPU. The first has its local cores, and the last all cores.

        The first is empty if restriction has left no local core. Otherwise the GPU would seem as near as a local one.
        """
        gpu = self.gpu(gpu_id)
        return list(dict.fromkeys([gpu.cores, *gpu.core_rings, self.core_ids]))

    def nic(self, name: str) -> Nic:
        """Return the NIC with this name, or raise InputError."""
        for nic in self.nics:
            if nic.name == name:
                return nic
        raise InputError(f"{self.host or 'the node'} has no NIC {name!r}")

    def pus_of(self, cores: IdSet) -> IdSet:
        """Return the operating system's CPU numbers of these cores. Cores that the node lacks are ignored."""
        return IdSet.union(self.cores[core].pus for core in cores & self.core_ids)

    def cores_of(self, pus: IdSet) -> IdSet:
        """Return the cores that hold any of these CPUs."""
        return IdSet(core.id for core in self.cores if core.pus & pus)

    def nested_order(self, cores: Sequence[int]) -> list[int]:
        """Return these cores in the order in which hwloc would number them after restricting the topology to them.

        hwloc sorts siblings by their first remaining CPU, so where CPU numbers alternate between packages, restriction
        can put the second package first. Cores that the node lacks come last.
        """
        present = [self.cores[core] for core in cores if core < len(self.cores)]
        absent = [core for core in cores if core >= len(self.cores)]
        first_cpu: dict[int, int] = {}  # ancestor -> the lowest CPU that remains under it
        for core in sorted(present, key=lambda core: core.pus.first):
            for ancestor in core.branch:
                first_cpu.setdefault(ancestor, core.pus.first)
        present.sort(key=lambda core: ([first_cpu[ancestor] for ancestor in core.branch], core.id))
        return [core.id for core in present] + absent

    @cached_property
    def node_type(self) -> tuple[object, ...]:
        """Return a key that is equal for nodes that differ only in host name, UUIDs, device files and health."""
        memory_gib = self.memory and self.memory >> 30
        return (
            self.cores,
            tuple(map(_gpu_type, self.gpus)),
            self.nics,
            self.has_io,
            self.other_vendors,
            self.fabric,
            self.intel_graphics == FIRST,
            memory_gib,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the whole model as JSON data, which `from_dict` reads."""
        return {
            "version": _FORMAT_VERSION,
            "host": self.host,
            "cores": [[str(core.pus), core.package, core.numa, core.l3, list(core.branch)] for core in self.cores],
            "gpus": [_gpu_to_dict(gpu) for gpu in self.gpus],
            "nics": [nic._asdict() for nic in self.nics],
            "has_io": self.has_io,
            "stamped": self.stamped,
            "other_vendors": list(self.other_vendors),
            "memory": self.memory,
            "efficiency_cores": str(self.efficiency_cores),
            "fabric": self.fabric,
            "intel_graphics": self.intel_graphics,
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Topology:
        """Read what `to_dict` wrote, in this release or an earlier one."""
        try:
            version = data["version"]
            if version not in (1, 2, 3, _FORMAT_VERSION):
                raise InputError(f"the stored topology has version {version!r}; upgrade rverify to read it")
            if version == _FORMAT_VERSION:
                return cls._from_fields(data)
            if version == 3:
                return with_memory_marks(cls._from_fields(data))
            if "added" in data:
                return with_memory_marks(cls._from_fields(merge_added_keys(data)))
            return with_memory_marks(upgraded(cls._from_fields(data)))
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InputError(f"the stored topology is damaged: {error!r}") from None

    @classmethod
    def _from_fields(cls, data: Mapping[str, Any]) -> Topology:
        cores = (
            Core(core_id, IdSet.parse(pus), package, numa, l3, tuple(branch))
            for core_id, (pus, package, numa, l3, branch) in enumerate(data["cores"])
        )
        return cls(
            host=data["host"],
            cores=tuple(cores),
            gpus=tuple(_gpu_from_dict(gpu) for gpu in data["gpus"]),
            nics=tuple(Nic(**nic) for nic in data["nics"]),
            has_io=data["has_io"],
            stamped=data["stamped"],
            other_vendors=tuple(data.get("other_vendors", ())),
            memory=data.get("memory"),
            efficiency_cores=IdSet.parse(data.get("efficiency_cores", "")),
            fabric=data.get("fabric"),
            intel_graphics=data.get("intel_graphics"),
        )


def cores_of_threads(threads: Iterable[int], cores: Sequence[Core]) -> IdSet:
    """Return the ids of the cores that have these hardware threads, which are counted core by core from 0.

    A thread beyond the last is given to a further core of the same size, which the node does not have.
    """
    core_by_thread = [core.id for core in cores for _ in core.pus]
    last = cores[-1]
    ids = []
    for thread in threads:
        beyond = thread - len(core_by_thread)
        ids.append(core_by_thread[thread] if beyond < 0 else last.id + 1 + beyond // max(len(last.pus), 1))
    return IdSet(ids)


def _gpu_type(gpu: Gpu) -> tuple[object, ...]:
    """Return the values of the fields that a GPU has in common with its counterpart on a node of the same type."""
    return tuple(value for name, value in vars(gpu).items() if name not in _PER_NODE_FIELDS)


def _gpu_to_dict(gpu: Gpu) -> dict[str, Any]:
    return {
        **vars(gpu),
        "cores": str(gpu.cores),
        "core_rings": [str(ring) for ring in gpu.core_rings],
        "peers": str(gpu.peers),
        "nics": list(gpu.nics),
        "nic_distances": [list(pair) for pair in gpu.nic_distances],
        "device_files": list(gpu.device_files),
    }


def _gpu_from_dict(data: Mapping[str, Any]) -> Gpu:
    decoded = {
        "cores": IdSet.parse(data["cores"]),
        "core_rings": tuple(IdSet.parse(ring) for ring in data["core_rings"]),
        "peers": IdSet.parse(data["peers"]),
        "nics": tuple(data["nics"]),
        "nic_distances": tuple((name, distance) for name, distance in data["nic_distances"]),
        "device_files": tuple(data.get("device_files", ())),
    }
    return Gpu(**{**data, **decoded})
