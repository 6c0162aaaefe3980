"""Start commands on one GPU: as a job of `run`, under a lease, or as a job of Flux.

Each launcher is a context manager that takes the GPU and yields a `Launch`. None touches the user's own queue.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from typing import NamedTuple

from commands import RVERIFY, FailedError, SkippedError, require_time_left, run_in_background

import rverify
from rverify.binding.runtimes import MASK_VARIABLES
from rverify.local.confine.plan import why_no_namespaces

# Less than the job takes. `status` then names the job with the memory that it has traced to it.
BOOKED_MEMORY = "64M"

_FLUX_STATUS_LAG = 40  # a broker polls the driver every 5 seconds, and less often if that is slow
_ORDER_VARIABLES = ("CUDA_DEVICE_ORDER", "ZE_FLAT_DEVICE_HIERARCHY", "ZE_ENABLE_PCI_ID_DEVICE_ORDER")
_PRINT_ENVIRONMENT = "import json, os, sys; print(json.dumps(dict(os.environ)), flush=True); sys.stdin.read()"


class Launch(NamedTuple):
    """How to start a command as a job, and how to ask about it."""

    prefix: list  # the words before the command
    env: dict
    status_options: list
    status_lag: float = 0  # the most seconds by which `status` may be behind the driver

    @property
    def waiting_prefix(self):
        """Return the words before a command that is to wait in the queue."""
        return [word for word in self.prefix if word != "--no-wait"]


def why_busy(gpu):
    """Return why a job that wants the whole GPU could not start now, such as another's job on it, or None."""
    try:
        with _state_dir() as folder, rverify.lease(state_dir=folder, no_wait=True, gpus=gpu.id, exclusive=True):
            return None
    except rverify.NotPlacedError as error:
        if error.status != os.EX_TEMPFAIL:
            raise
        return str(error)


@contextlib.contextmanager
def under_run(gpu, enforce=None):
    """Start each command with `rverify run`. `enforce` is that key of a standing policy."""
    with _state_dir() as folder:
        state_dir = ["--state-dir", folder]
        if enforce:
            _init(state_dir, enforce)
        prefix = [RVERIFY, "run", *state_dir, "--no-wait", "--gpus", gpu.id, *_memory_option(gpu), "--"]
        yield Launch(prefix, dict(os.environ), state_dir)


@contextlib.contextmanager
def under_confined_run(gpu):
    """Start each command with `rverify run`, under a standing policy that has `enforce.devices`."""
    if cause := why_no_namespaces():
        raise SkippedError(cause)
    with under_run(gpu, {"devices": True}) as launch:
        yield launch


@contextlib.contextmanager
def beside_a_lease(gpu):
    """Hold the GPU with a lease, and start each command as a job without GPUs that copies the lease's masks."""
    with under_lease(gpu) as lease:
        masks = [f"{name}={lease.env[name]}" for name in (*MASK_VARIABLES, *_ORDER_VARIABLES) if name in lease.env]
        without_masks = [f"--unset={name}" for name in MASK_VARIABLES]
        prefix = [RVERIFY, "run", *lease.status_options, "--no-wait", "-g0", "--", "env", *without_masks, *masks]
        yield Launch(prefix, dict(os.environ), lease.status_options)


@contextlib.contextmanager
def under_lease(gpu):
    """Hold the GPU with `rverify.lease`, and start each command in the lease's environment."""
    memory = BOOKED_MEMORY if gpu.memory else None
    with _state_dir() as folder, rverify.lease(state_dir=folder, no_wait=True, gpus=gpu.id, gpu_memory=memory) as lease:
        yield Launch([], lease.env, ["--state-dir", folder])


@contextlib.contextmanager
def under_flux(gpu, enforce=None):
    """Start a Flux instance of one broker with the plugins, and each command with `flux run`."""
    if why := rverify.FluxInstance.missing():
        raise SkippedError(why)
    env = {name: value for name, value in os.environ.items() if name not in ("RVERIFY_STATE_DIR", "RVERIFY_JOB_ID")}
    with tempfile.NamedTemporaryFile("w", prefix="rverify-test-gpu-", suffix=".json") as policy:
        print(json.dumps({"enforce": enforce or {}}), file=policy, flush=True)
        options = ["--policy", policy.name, "--gpus", gpu.id]
        start = [RVERIFY, "flux", "start", *options, "--", sys.executable, "-c", _PRINT_ENVIRONMENT]
        with run_in_background(start, env) as instance:
            yield Launch(["flux", "run", "-n1", "-g1", *_memory_option(gpu)], instance.printed, [], _FLUX_STATUS_LAG)


@contextlib.contextmanager
def under_nested_flux(gpu):
    """Start each command in an instance that is itself a job of Flux."""
    with under_flux(gpu) as launch:
        yield launch._replace(prefix=["flux", "alloc", "-n1", "-g1", "flux", "run", "-n1", "-g1"])


def _init(state_dir, enforce):
    words = [RVERIFY, "init", "-", *state_dir]
    policy = json.dumps({"enforce": enforce})
    done = subprocess.run(words, input=policy, capture_output=True, text=True, timeout=require_time_left())
    if done.returncode:
        raise FailedError(f"init: {done.stderr}")


def _state_dir():
    return tempfile.TemporaryDirectory(prefix="rverify-test-gpu-")


def _memory_option(gpu):
    return [f"--gpu-memory={BOOKED_MEMORY}"] if gpu.memory else []
