"""Find configurations that Slurm accepts, but under which jobs get other GPUs than the admin meant.

Most come from one fact: a mask such as CUDA_VISIBLE_DEVICES holds Slurm's indexes, which count the GPUs of gres.conf.
The runtime reads them as positions among the GPUs that it can open.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

from rverify.base.text import natural_key
from rverify.plugins.slurm.slurmd.devices import CONTROL_FILES
from rverify.plugins.slurm.slurmd.local_cores import is_in_core_order, local_cores
from rverify.plugins.slurm.slurmd.node_config import NodeConfig
from rverify.rspec.idset import IdSet
from rverify.topology.faults import ERROR, WARNING, Fault

_CONSTRAIN_ADVICE = "Set ConstrainDevices=yes, with task/cgroup"


def trap_faults(config: NodeConfig) -> Iterator[Fault]:
    """Yield the traps in one node's configuration. A node without GPUs has none."""
    if config.gpus:
        yield from _unconstrained_devices(config)
        yield from _order_faults(config)
        yield from _skipped_gpus(config)
        yield from _stacked_masks(config)
        yield from _files_that_are_not_gpus(config)
        yield from _ignored_types(config)


def _unconstrained_devices(config: NodeConfig) -> Iterator[Fault]:
    if config.conf.constrains_devices and not config.conf.has("taskplugin", "cgroup"):
        text = "ConstrainDevices=yes does nothing unless TaskPlugin has task/cgroup."
        yield Fault("devices-not-constrained", WARNING, IdSet(config.ids), text)
    elif not config.conf.denies_other_gpus and not config.autodetect and any(gpu.is_mig for gpu in config.gpus):
        text = "without AutoDetect, masks hold indexes, which cannot select a MIG instance."
        yield Fault("devices-not-constrained", WARNING, IdSet(config.ids), f"{text} {_CONSTRAIN_ADVICE}.")


def _order_faults(config: NodeConfig) -> Iterator[Fault]:
    """Check lines that are out of the hardware's order, which is how a site tells Slurm which GPU to prefer."""
    if config.autodetect:
        last_files = [record.files[-1] for record in config.registration.gpu_records if record.files]
        if last_files != sorted(last_files, key=natural_key) and not _follows_lines(config):
            text = f"{config.autodetect} sorts the GPUs again, so the order of the lines has no effect."
            yield Fault("gpu-order-ignored", WARNING, IdSet(config.ids), text)
    elif config.has_missing_gpu:
        return  # the id of a missing GPU says nothing about the order
    elif config.ids != sorted(config.ids):
        yield from _reordered_gpus(config)


def _follows_lines(config: NodeConfig) -> bool:
    """Return whether Slurm has the GPUs in the order of their lines."""
    line_numbers = [gpu.line.number for gpu in config.gpus]
    return line_numbers == sorted(line_numbers)


def _reordered_gpus(config: NodeConfig) -> Iterator[Fault]:
    """Check that an order other than the hardware's is safe, and that Slurm honours it as a preference."""
    ids = IdSet(config.ids)
    follows_lines = _follows_lines(config)
    if not config.conf.denies_other_gpus:
        text = f"Slurm lists the GPUs as {', '.join(map(str, config.ids))}"
        if not follows_lines:
            text += ", by the order of the types in Gres= and with NodeName= lines last"
        text += ". A mask counts in that order, so a job lands on a GPU that Slurm did not book"
        severity = ERROR
        if config.conf.runs_our_task_prolog:
            text += " wherever the TaskProlog has not written its mask again"
            severity = WARNING
        yield config.gpus[0].line.fault("gpu-order-unsafe", f"{text}. {_CONSTRAIN_ADVICE}.", severity, ids)
    if not follows_lines or len({gpu.type for gpu in config.gpus}) > 1 or is_in_core_order(local_cores(config)):
        return  # the order follows the types or the cores, and need not be a preference
    if len({gpu.cores for gpu in config.gpus}) > 1:
        text = "the GPUs are on different sockets, and Slurm puts a job's socket before the order of the lines."
        yield Fault("gpu-order-ignored", WARNING, ids, text)
    if any(config.shares()) and config.conf.has("selecttypeparameters", "ll_shared_gres"):
        yield Fault("gpu-order-ignored", WARNING, ids, "LL_SHARED_GRES picks the least loaded GPU, whatever the order.")


def _skipped_gpus(config: NodeConfig) -> Iterator[Fault]:
    """Find GPUs that their runtime numbers differently from Slurm. Only rverify's TaskProlog makes up for that."""
    if config.conf.runs_our_task_prolog or config.has_missing_gpu:
        return
    ids = config.offered
    if config.topology and config.topology.has_io:
        gpus = [config.topology.gpu(id_) for id_ in ids]
        has_several_vendors = len({gpu.vendor for gpu in gpus}) > 1
        skips_a_gpu = any(gpu.index >= len(gpus) for gpu in gpus)
    else:
        has_several_vendors = False
        minors = {gpu.card_minor for gpu in config.gpus}
        skips_a_gpu = None not in minors and minors != set(range(len(minors)))
    if has_several_vendors or skips_a_gpu:
        cause = "the GPUs are of several vendors" if has_several_vendors else "gres.conf skips a GPU"
        text = f"{cause}, so Slurm's masks, which count its lines, do not name GPUs {ids}."
        fix = "Install the TaskProlog, which renumbers them: rverify slurm install"
        yield Fault("gpu-skipped", WARNING, ids, f"{text} {fix}")


def _stacked_masks(config: NodeConfig) -> Iterator[Fault]:
    """Find AMD GPUs that get two masks. HIP applies CUDA_VISIBLE_DEVICES on top of ROCR_VISIBLE_DEVICES."""
    records = config.registration.gpu_records
    if config.conf.constrains_devices or config.conf.runs_our_task_prolog or not records:
        return
    if config.topology:
        has_amd = any(gpu.vendor == "amd" and gpu.id in config.offered for gpu in config.topology.gpus)
    else:
        has_amd = any(gpu.has_render_node for gpu in config.gpus)
    flags = config.registration.env_flags
    asks_for_both = {"amd_gpu_env", "nvidia_gpu_env"} <= flags
    gets_both_by_default = has_amd and not flags and not config.autodetect
    if asks_for_both or gets_both_by_default:
        text = "Slurm sets both ROCR_ and CUDA_VISIBLE_DEVICES, which on AMD GPUs stack and hide all but GPU 0."
        fix = "Install the TaskProlog (rverify slurm install), or set Flags=amd_gpu_env"
        yield records[0].line.fault("masks-stack", f"{text} {fix}.", WARNING, IdSet(config.ids))


def _files_that_are_not_gpus(config: NodeConfig) -> Iterator[Fault]:
    """Find a File= that Slurm takes for a GPU, though it is a control file or one of a MIG instance's three."""
    for gpu in config.gpus:
        if os.path.basename(gpu.own_file) in CONTROL_FILES:
            text = f"{gpu.own_file} belongs to all GPUs, and Slurm takes it for one more. Leave it out."
            yield gpu.line.fault("gres-line-invalid", text)
    partial = next((gpu for gpu in config.gpus if gpu.is_mig and len(gpu.files) == 1), None)
    if partial:
        text = f"Slurm takes {partial.own_file} alone for a GPU. Give a MIG instance's three files with MultipleFiles=."
        yield partial.line.fault("gres-line-invalid", text)


def _ignored_types(config: NodeConfig) -> Iterator[Fault]:
    typed = next((record for record in config.registration.gres["gpu"].listed if record.type), None)
    if typed and not any(gpu.type for gpu in config.gpus):
        text = f"{config.node.line.place} declares no type, so no job can ask for Type={typed.type}. Add it to Gres=."
        yield typed.line.fault("gres-type-ignored", text, WARNING)
