"""Advise the settings that would put more of a job's tasks next to their GPU.

Each of them affects other jobs too, so `gres-conf` names them in its warnings, and never among the edits that it needs.
"""

from __future__ import annotations

from collections.abc import Iterator

from rverify.plugins.slurm.conf import releases
from rverify.plugins.slurm.conf.releases import Release
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.slurmd.cpu_layout import Sockets, core_ids_to_indexes
from rverify.plugins.slurm.slurmd.dealing import BLOCK_ADVICE, BLOCK_BY_DEFAULT, DealtGpu, tasks_next_to_gpu
from rverify.plugins.slurm.slurmd.offer import NodeOffer
from rverify.rspec.idset import IdSet


def locality_advice(offer: NodeOffer, sockets: Sockets, site: SlurmConf, release: Release | None) -> Iterator[str]:
    """Yield the advice for one node. It has none if a preference decides the order, or all GPUs have the same cores."""
    layout = sockets.layout()
    gpus = [DealtGpu(core_ids_to_indexes(offered.gpu.cores, sockets.cores), IdSet()) for offered in offer.gpus]
    local_cores = {gpu.local_cores for gpu in gpus}
    if layout is None or offer.has_preference or not all(local_cores) or len(local_cores) < 2:
        return

    in_core_order = sorted(gpus, key=lambda gpu: gpu.local_cores.first)
    as_listed = tasks_next_to_gpu(gpus, layout, is_block=True)
    best = tasks_next_to_gpu(in_core_order, layout, is_block=True)
    if as_listed < best and not offer.order.by_cores:
        yield (
            f"in the driver's order, {as_listed} of {len(gpus)} tasks with --gpus-per-task=1 get the GPU next to them."
            " gres-conf lists the GPUs by their cores where it finds ConstrainDevices=yes and task/cgroup in force,"
            " and AutoDetect is off"
        )

    cyclic = tasks_next_to_gpu(in_core_order, layout, is_block=False)
    since = releases.NEAREST_GPU_FOR_EACH_TASK
    deals_by_line = release is None or release < since
    if cyclic < best and deals_by_line and not site.has("selecttypeparameters", BLOCK_BY_DEFAULT):
        effect = f"only {cyclic} of {len(gpus)} with --gpus-per-task=1 get the GPU next to them"
        yield f"tasks take the sockets in turn, so before Slurm {since} {effect}. {BLOCK_ADVICE}"

    has_own_plugins = site.settings.get("taskplugin") and not site.has("taskplugin", "none")
    if has_own_plugins and not site.has("taskplugin", "affinity"):
        yield "tasks stay next to their GPU only with task/affinity in TaskPlugin, which binds every job's tasks"
