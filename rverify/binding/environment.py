"""The environment that selects a job's GPUs and NICs.

change = job_environment(topology, gpus=[5], nics=["hsi0"])
subprocess.run(command, env=change.apply(os.environ))
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Container, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from rverify.base.errors import InputError
from rverify.binding import runtimes as rt

if TYPE_CHECKING:
    from rverify.topology.model import Gpu, Topology

MPS_THREADS = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
MPS_MEMORY = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
_MIB = 1 << 20


class Share(NamedTuple):
    """A job's part of one shared GPU: `sessions` out of `max_sessions`, and its bytes of memory if it named any."""

    sessions: int
    max_sessions: int
    memory: int | None = None


class Environment(NamedTuple):
    """Variables to set and to unset. No name is in both."""

    set: Mapping[str, str]
    unset: tuple[str, ...] = ()

    def apply(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """A copy of `inherited` with the change made."""
        return {**{name: value for name, value in inherited.items() if name not in self.unset}, **self.set}

    def to_dict(self) -> dict[str, Any]:
        return {"set": dict(self.set), "unset": list(self.unset)}

    def to_shell(self) -> str:
        """Lines for a POSIX shell's `eval`."""
        lines = [f"unset {name}" for name in self.unset]
        lines += [f"export {name}={_shell_word(value)}" for name, value in self.set.items()]
        return "".join(f"{line}\n" for line in lines)


def job_environment(
    topology: Topology,
    gpus: Iterable[int],
    nics: Iterable[str] = (),
    *,
    accessible: Container[int] | None = None,
    shares: Mapping[int, Share] | None = None,
    selectors: Mapping[int, str] | None = None,
) -> Environment:
    """Select `gpus` (node-wide ids) and `nics`, and hide the node's other GPUs, whatever their vendor.

    nics: leave empty for max_hca_per_gpu=inf, which sets no variable.
    accessible: the GPUs that a device cgroup lets the job open; indexes then count within those.
    shares: by GPU id, for a shared request; gives the MPS limits.
    selectors: by GPU id, the variable that a policy declares for that device.
    """
    wanted = frozenset(gpus)
    vendors = {vendor: rt.numbering(topology, vendor, accessible) for vendor in topology.vendors}
    chosen = {vendor: {i: g for i, g in found.items() if g.id in wanted} for vendor, found in vendors.items()}
    _require_all(wanted, chosen, topology)

    variables: dict[str, str] = {}
    if "nvidia" in chosen or not wanted:
        variables.update(_nvidia(chosen.get("nvidia", {}), shares or {}))
    if "amd" in chosen:
        variables[rt.ROCR_MASK] = _join(chosen["amd"]) or rt.NO_DEVICE
        if chosen["amd"] and rt.CUDA_MASK in variables:
            # HIP would otherwise read the mask that is meant for the NVIDIA cards.
            variables[rt.HIP_MASK] = _join(range(len(chosen["amd"])))
    if "intel" in chosen:
        variables[rt.ZE_MASK] = _join(chosen["intel"]) or rt.NO_ZE_DEVICE
        variables[rt.ZE_HIERARCHY] = "FLAT" if rt.counts_intel_tiles(topology) else "COMPOSITE"
        variables[rt.ZE_ORDER] = "1"
    variables = {**_declared(chosen, selectors or {}), **variables, **nic_variables(topology, nics)}
    stale = rt.STACKED_ON_ROCR if "amd" in chosen else ()
    return Environment(variables, tuple(name for name in stale if name not in variables))


def nic_variables(topology: Topology, nics: Iterable[str]) -> dict[str, str]:
    """What restricts UCX, NCCL and libfabric's Slingshot provider to these NICs."""
    by_name = {nic.name: nic for nic in topology.nics}
    selected = [by_name[name] for name in nics]
    ports = [f"{nic.name}:{nic.port or 1}" for nic in selected if nic.kind == "openfabrics"]
    # Slingshot's network interface hsnN (or hsiN) belongs to the device cxiN.
    cxi = [re.sub(r"^hs[in](?=\d+$)", "cxi", nic.name) for nic in selected if nic.kind == "slingshot"]
    variables = {}
    if ports:
        variables["UCX_NET_DEVICES"] = _join(ports)
        variables["NCCL_IB_HCA"] = "=" + _join(ports)  # without "=", mlx5_1 matches mlx5_10 too
    if cxi:
        variables["FI_CXI_DEVICE_NAME"] = _join(cxi)
    return variables


def _require_all(wanted: frozenset[int], chosen: Mapping[str, Mapping[int, Gpu]], topology: Topology) -> None:
    absent = wanted - {gpu.id for gpus in chosen.values() for gpu in gpus.values()}
    if not absent:
        return
    first = min(absent)
    if first in topology.gpu_ids:
        raise InputError(f"GPU {first} is not among the GPUs that the device cgroup lets this job open")
    present = f"its GPUs are {topology.gpu_ids}" if topology.gpus else "it has no GPUs"
    raise InputError(f"{topology.host or 'the node'} has no GPU {first}: {present}")


def _nvidia(gpus: Mapping[int, Gpu], shares: Mapping[int, Share]) -> dict[str, str]:
    if not gpus:
        return {rt.CUDA_MASK: rt.NO_DEVICE}
    # CUDA takes a MIG instance by UUID only, and a list cannot mix UUIDs with indexes.
    uuids = [gpu.uuid for gpu in gpus.values() if gpu.uuid]
    by_uuid = len(uuids) == len(gpus) and any(uuid.startswith("MIG-") for uuid in uuids)
    variables = {rt.CUDA_MASK: _join(uuids if by_uuid else gpus), rt.CUDA_ORDER: "PCI_BUS_ID"}
    held = {position: shares[gpu.id] for position, gpu in enumerate(gpus.values()) if gpu.id in shares}
    # MPS has one percentage for all of a process's devices, so the smallest share decides.
    percent = min((-(-100 * share.sessions // share.max_sessions) for share in held.values()), default=100)
    if percent < 100:
        variables[MPS_THREADS] = str(percent)
    caps = [f"{position}={-(-share.memory // _MIB)}M" for position, share in held.items() if share.memory]
    if caps:
        variables[MPS_MEMORY] = _join(caps)
    return variables


def _declared(chosen: Mapping[str, Mapping[int, Gpu]], selectors: Mapping[int, str]) -> dict[str, str]:
    indexes: dict[str, list[int]] = {}
    for vendor, gpus in chosen.items():
        for position, (index, gpu) in enumerate(gpus.items()):
            name = selectors.get(gpu.id)
            if name is None:
                continue
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise InputError(f"{name!r} cannot select a GPU: it is not the name of an environment variable")
            indexes.setdefault(name, []).append(position if vendor == "amd" and name in rt.STACKED_ON_ROCR else index)
    return {name: _join(values) for name, values in indexes.items()}


def _join(values: Iterable[object]) -> str:
    return ",".join(map(str, values))


def _shell_word(text: str) -> str:
    word = shlex.quote(text)
    return f"'{word}'" if word.startswith("=") else word  # zsh would look for a command of that name
