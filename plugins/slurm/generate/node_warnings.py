"""The warnings of `gres-conf` for one node: what it had to guess, and which parts of the policy Slurm cannot follow."""

from __future__ import annotations

from collections.abc import Iterator

from rverify.base.text import named_ids, plural
from rverify.placement.model.policy import Policy
from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.slurmd.autodetect import detected_name
from rverify.plugins.slurm.slurmd.cpu_layout import Sockets
from rverify.plugins.slurm.slurmd.offer import NodeOffer
from rverify.rspec.idset import IdSet
from rverify.topology.model import LOST, UNHEALTHY


def node_warnings(offer: NodeOffer, sockets: Sockets, *, has_autodetect: bool) -> Iterator[str]:
    """Yield the warnings for one node, without its name."""
    yield from _core_warnings(offer, sockets)
    if not offer.topology.has_io:
        yield "the dump has no I/O devices, so no GPU is listed. Dump again with: rverify dump"
    if offer.gpus:
        yield from _device_warnings(offer)
        yield from _numbering_warnings(offer)
        yield from _autodetect_warnings(offer) if has_autodetect else _order_warnings(offer, sockets)
        yield from _shard_warnings(offer)
        yield from (f"Slurm cannot honour {part}" for part in _unsupported_policy_parts(offer))


def _core_warnings(offer: NodeOffer, sockets: Sockets) -> Iterator[str]:
    topology = offer.topology
    if left_out := len(topology.cores) - len(sockets.cores):
        since = releases.EFFICIENCY_CORES_LEFT_OUT
        yield f"{plural(left_out, 'efficiency core')} left out, as Slurm itself does from {since}"
    if not sockets.cores:
        yield "the dump has no cores; take Sockets= and CoresPerSocket= from `slurmd -C`"
    elif not sockets.have_equal_size:
        yield "the sockets differ in size, so they are described as one and no GPU has local cores"
    numa_nodes = Sockets(topology, "numa")
    for offered in offer.gpus:
        with_numa = len(numa_nodes.cores_near(offered.gpu))
        without_numa = len(sockets.cores_near(offered.gpu))
        if with_numa < without_numa:
            benefit = f"the {with_numa} cores next to their GPU, and not any of {without_numa}"
            yield f"--numa-as-socket would give jobs {benefit}"
            break


def _device_warnings(offer: NodeOffer) -> Iterator[str]:
    gpus = [offered.gpu for offered in offer.gpus]
    if guessed := IdSet(gpu.id for gpu in gpus if not gpu.device_files):
        yield f"File= is a guess for {named_ids('GPU', guessed)}. `rverify dump` on the node records the real files"
    if tiles := IdSet.union(offered.ids for offered in offer.gpus if len(offered.ids) > 1):
        yield f"{named_ids('GPU', tiles)} are tiles that share their card's device file, so Slurm offers whole cards"
    if failed := IdSet(gpu.id for gpu in gpus if gpu.state in (LOST, UNHEALTHY)):
        yield f"the driver reports {named_ids('GPU', failed)} lost or unhealthy, so the hooks would drain the node"
    if displays := IdSet(id_ for id_ in offer.unused if offer.topology.gpu(id_).display_only):
        yield f"no line for {named_ids('GPU', displays)}, which is for a display. A policy can set enabled: true"


def _numbering_warnings(offer: NodeOffer) -> Iterator[str]:
    """Warn if a runtime would number the GPUs differently from Slurm's masks."""
    used = [offered.gpu for offered in offer.gpus]
    unused = [offer.topology.gpu(id_) for id_ in offer.unused]
    effect = "so Slurm's masks need the TaskProlog of `rverify slurm install`"
    if len({gpu.vendor for gpu in used}) > 1:
        yield f"the GPUs are of several vendors, {effect}"
    elif any(skipped.vendor == gpu.vendor and skipped.index < gpu.index for skipped in unused for gpu in used):
        yield f"the runtime also counts {named_ids('GPU', offer.unused)}, which Slurm does not hide, {effect}"


def _autodetect_warnings(offer: NodeOffer) -> Iterator[str]:
    if offer.has_preference:
        yield "the GPU preference is left out: AutoDetect keeps the driver's order, and puts a job's socket before it"
    names_by_type = {offered.type: detected_name(offered.gpu) for offered in offer.gpus if offered.gpu.model}
    for type_, name in names_by_type.items():
        if type_.lower() not in name:
            yield f"the type {type_} is no part of the name {name}, so AutoDetect finds no cores or links for its GPUs"


def _order_warnings(offer: NodeOffer, sockets: Sockets) -> Iterator[str]:
    ids = [offered.gpu.id for offered in offer.gpus]
    if offer.has_preference:
        yield from _preference_warnings(offer, sockets)
    elif ids != sorted(ids) and not offer.order.by_cores:
        yield "Slurm keeps the GPUs of one type together, an order that is safe only with ConstrainDevices=yes"


def _preference_warnings(offer: NodeOffer, sockets: Sockets) -> Iterator[str]:
    """Say where the order of preference does not hold, and what it costs where it does."""
    ids = [offered.gpu.id for offered in offer.gpus]
    if not (offer.order.by_priority or offer.follows_priorities):
        cause = "under ConstrainDevices=no, Slurm's masks would name other GPUs than it booked"
        fix = "Set ConstrainDevices=yes or run `rverify slurm install`, and then run gres-conf again"
        yield f"the GPU preference is left out: {cause}. {fix}"
        return
    if ids != sorted(ids):
        yield "the GPU preference is the lines' order, which is safe only with ConstrainDevices=yes and no AutoDetect"
    if not offer.follows_priorities:
        fix = "To interleave them, give them all one type_name"
        yield f"the GPU preference holds only within a type: Slurm keeps the GPUs of one type together. {fix}"
    spans_sockets = len({sockets.cores_near(offered.gpu) for offered in offer.gpus}) > 1
    if spans_sockets and not offer.is_strictly_ordered:
        yield "the GPU preference holds only within a socket; with --mode priority it goes before a job's socket"
    elif spans_sockets and not offer.order.across_sockets:
        yield "the GPU preference holds only within a socket: RestrictedCoresPerGPU or ENFORCE_BINDING_GRES is set"
    elif spans_sockets:
        yield (
            "mode priority leaves out Cores=, so that the GPU preference holds across sockets. That costs locality:"
            " a job's cores may be on another socket than its GPU, and --gpus-per-socket, --gpu-bind=closest and"
            " --gres-flags=enforce-binding no longer work"
        )
    if offer.is_strictly_ordered and any(offered.gpu.peers for offered in offer.gpus):
        yield "mode priority leaves out Links=, so a job gets the preferred GPUs even if they are not linked"


def _shard_warnings(offer: NodeOffer) -> Iterator[str]:
    unshared = IdSet(offered.gpu.id for offered in offer.gpus if offered.max_sessions > 1 and not offer.shards(offered))
    if unshared:
        yield f"no shards on {named_ids('GPU', unshared)}: MIG instances get some only if all GPUs have one limit"
    undivided = IdSet(
        offered.gpu.id
        for offered in offer.gpus
        if offered.settings.session_memory and not offered.settings.max_sessions
    )
    if undivided:
        yield f"session_memory gives {named_ids('GPU', undivided)} no shards: the memory is not known; set `memory`"
    shared = (offered.gpu for offered in offer.gpus if (offered.settings.max_sessions or 1) > 1)
    if exclusive := IdSet(gpu.id for gpu in shared if gpu.exclusive_process):
        advice = "To share it, start an MPS daemon or set the mode to DEFAULT, and dump again"
        yield f"one job at a time on {named_ids('GPU', exclusive)}, which is in exclusive-process mode. {advice}"
    if not offer.has_shards:
        return
    mode = offer.policy.mode
    distinct_priorities = len({offered.priority for offered in offer.gpus})
    if mode == "load":
        if distinct_priorities > 1:
            yield "in mode load the GPU preference only breaks ties; --mode priority fills GPUs in order"
    elif mode == "priority":
        if distinct_priorities < len(offer.gpus):
            yield "GPUs of equal priority do not share the load: Slurm fills one after the other"
    else:
        yield f"mode {mode}: Slurm fills GPUs in the order of the lines, not the fullest first"


def _unsupported_policy_parts(offer: NodeOffer) -> Iterator[str]:
    """Name each part of the policy that Slurm's files cannot express, and say why or what to use for it."""
    policy = offer.policy
    node = offer.settings
    gpus = [offered.settings for offered in offer.gpus]
    if node.max_sessions:
        yield "the node's max_sessions: Slurm has only the sum of the shards"
    if policy.default_sessions:
        yield "default_sessions: a job gets shards only if it asks with --gres=shard:N"
    if any(gpu.memory and not gpu.session_memory for gpu in gpus):
        yield "GPU memory: Slurm does not count it"
    if any(gpu.max_foreign_memory is not None for gpu in gpus):
        yield "max_foreign_memory: Slurm does not see what other programs use"
    if policy.mps_threads:
        yield "mps_threads: use Slurm's own gres/mps"
    if policy.mode in ("pack", "dense") and not offer.has_shards:  # with shards, `_shard_warnings` says more
        yield f"mode {policy.mode}: its select plugin chooses the node"
    if policy.job_types or node.job_types is not None or any(gpu.job_types is not None for gpu in gpus):
        yield "job_types: use partitions or QOS"
    if policy.gpu_resources:
        yield "gpu_resources: a job can ask only for a Type"
    if node.group or policy.affinity != Policy().affinity:
        yield "group and affinity: use Features="
    if offer.resources:
        yield f"resources ({', '.join(offer.resources)}): declare each as a GRES of its own"
    if policy.data.get("queue"):
        yield "queue: Slurm's own priorities order the queue"
    if policy.enforce != Policy().enforce:
        yield "enforce: rverify does not watch Slurm's jobs. To confine them, use ConstrainDevices=yes"
    if policy.data.get("users"):
        yield "users: use associations or QOS"
    if policy.max_hca_per_gpu != "inf":
        yield "max_hca_per_gpu by itself: it needs the TaskProlog of `rverify slurm install`"
