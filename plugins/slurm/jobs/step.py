"""What a process inside a Slurm job really has, found without asking the controller."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from pathlib import Path

from rverify.binding.devices import device_files, is_denied
from rverify.binding.masks import read_masks
from rverify.binding.runtimes import without_stacked_masks
from rverify.plugins.slurm.config.conf import SlurmConf, find_conf, gpu_ids
from rverify.rspec.idset import IdSet
from rverify.topology.model import Topology


def node_name(env: Mapping[str, str]) -> str:
    return env.get("SLURMD_NODENAME") or socket.gethostname().partition(".")[0]


def gpu_files(node: Topology, conf: SlurmConf | None, host: str) -> dict[int, Path]:
    """Each GPU's device file, by id."""
    listed = [gpu for gpu in conf.devices(host, "gpu") if gpu.file] if conf else []
    return {**dict(zip(gpu_ids(listed, node), (Path(gpu.file or "") for gpu in listed))), **device_files(node)}


def opening_gpus(node: Topology, env: Mapping[str, str]) -> IdSet | None:
    """The GPUs that a device cgroup lets through, or None if it denies none. Slurm denies only those it manages."""
    path = find_conf(env)
    files = gpu_files(node, SlurmConf(path) if path else None, node_name(env))
    denied = IdSet(gpu for gpu, file in files.items() if is_denied(file))
    return node.gpu_ids - denied if denied else None


def step_gpus(node: Topology, env: Mapping[str, str]) -> tuple[IdSet, IdSet | None]:
    """The GPUs that Slurm gave this process, and those that open."""
    accessible = opening_gpus(node, env)
    selection = read_masks(node, without_stacked_masks(node, env), accessible)
    # Slurm sets no mask for a job without GPUs, and that must not read as all of them.
    return selection.gpus if selection.variables else IdSet(), accessible
