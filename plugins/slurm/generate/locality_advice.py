"""Say how many of a job's tasks will be next to their GPU, and advise the settings that would make it more.

Each of these affects other jobs too, so `gres-conf` names them in its warnings, and not among the edits that it needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.generate.gres_conf import cores_by_id
from rverify.plugins.slurm.slurmd.cpu_layout import Sockets, core_ids_to_indexes
from rverify.plugins.slurm.slurmd.dealing import BLOCK_ADVICE, BLOCK_BY_DEFAULT, DealtGpu, tasks_next_to_gpu
from rverify.plugins.slurm.slurmd.offer import NodeOffer
from rverify.rspec.idset import IdSet


def locality_advice(
    offer: NodeOffer, sockets: Sockets, site: SlurmConf, release: Release | None, has_autodetect: bool
) -> Iterator[str]:
    """Yield the advice for one node. It has none if all of its GPUs are next to the same cores."""
    layout = sockets.layout()
    gpus = _dealt_gpus(offer, sockets, release, has_autodetect)
    local_cores = {gpu.local_cores for gpu in gpus}
    if layout is None or not all(local_cores) or len(local_cores) < 2:
        return

    is_block = site.has("selecttypeparameters", BLOCK_BY_DEFAULT)
    now = tasks_next_to_gpu(gpus, layout, is_block=is_block)
    with_block = tasks_next_to_gpu(gpus, layout, is_block=True)
    best = tasks_next_to_gpu(sorted(gpus, key=lambda gpu: gpu.local_cores.first), layout, is_block=True)
    if now < best:
        advice = [f"with --gpus-per-task=1, {now} of {len(gpus)} tasks get the GPU next to them, where {best} could"]
        if with_block < best:
            advice.append(_cause_of_order(offer))
        if now < with_block:
            advice.append(BLOCK_ADVICE)
        yield ". ".join(advice)

    has_own_plugins = site.settings.get("taskplugin") and not site.has("taskplugin", "none")
    if has_own_plugins and not site.has("taskplugin", "affinity"):
        yield "tasks stay next to their GPU only with task/affinity in TaskPlugin, which binds every job's tasks"


def _dealt_gpus(offer: NodeOffer, sockets: Sockets, release: Release | None, has_autodetect: bool) -> list[DealtGpu]:
    """Return the GPUs in the order of their lines. A release that is not known is taken to deal in that order."""
    local_cores = {offered.gpu.id: core_ids_to_indexes(offered.gpu.cores, sockets.cores) for offered in offer.gpus}
    preferred_by: Mapping[int, IdSet] = {}
    if release is not None and release >= releases.NEAREST_GPU_FOR_EACH_TASK:
        # AutoDetect takes Cores= from the driver.
        preferred_by = local_cores if has_autodetect else cores_by_id(offer, sockets)
    return [DealtGpu(cores, preferred_by.get(gpu_id, IdSet())) for gpu_id, cores in local_cores.items()]


def _cause_of_order(offer: NodeOffer) -> str:
    """Say why the lines are not in the order of their cores."""
    if offer.has_preference and offer.order.by_priority:
        return "That is the cost of the GPU preference"
    if offer.order.by_cores:
        return "Slurm keeps the GPUs of one type together"
    return (
        "gres-conf lists the GPUs by their cores once ConstrainDevices=yes and task/cgroup are in force and AutoDetect"
        " is off. Without that cgroup, the TaskProlog of `rverify slurm install` deals them again"
    )
