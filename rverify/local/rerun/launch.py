"""Call `rverify run --detach` for one job, in that job's directory and environment, and with its umask.

It is a new process and not a fork, since variables such as LD_LIBRARY_PATH count only when a process starts.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from rverify.base.errors import InputError
from rverify.base.files import can_be_read_again
from rverify.binding.runtimes import MASK_VARIABLES
from rverify.local.store.job_record import JobRecord
from rverify.local.store.locations import allocation_name
from rverify.local.store.saved_run import EXIT_ALREADY_RERUN, SavedRun

# Python would look for modules in the job's directory first. This makes it find this very rverify instead.
_PACKAGE_PARENT = str(Path(__file__).parents[3])
_PROGRAM = f"import sys; sys.path[:1] = []; sys.path += [{_PACKAGE_PARENT!r}]; import rverify.cli.main as m; m.main()"
_REPLACED_OPTIONS = ("--after", "--detach", "--no-wait", "--rerun-of", "--state-dir")
# The beginnings of the names of the variables that describe a Slurm job, a Flux instance or a Flux job.
_ALLOCATION_PREFIXES = ("SLURM_", "SLURMD_", "FLUX_URI", "FLUX_JOB_", "FLUX_TASK_", "FLUX_KVS_NAMESPACE", "PMI_")


def launch(
    record: JobRecord, saved: SavedRun, after: Sequence[str], state_dir: Path, warn: Callable[[str], None]
) -> str | None:
    """Queue a job again, and return its new id, or None if another `rerun` came first. Raise InputError on failure."""
    directory = record.directory
    if directory is None or not os.path.isdir(directory):
        raise InputError(f"its directory, {directory or 'which was deleted'}, is not there")

    options = {flag: values for flag, values in saved.options.items() if flag not in _REPLACED_OPTIONS}
    policy_text = ""
    if saved.policy is not None and not _is_still_there(directory, options.get("--policy")):
        options["--policy"] = ["-"]
        policy_text = json.dumps(saved.policy)
        warn("its policy file is gone, so it gets the policy that it had")
    if "--topology" in options and not _is_still_there(directory, options["--topology"]):
        del options["--topology"]
        warn("its topology file is gone, so it gets the state directory's topology")

    words = ["run", "--detach", f"--rerun-of={record.id}", f"--state-dir={state_dir}"]
    words += (f"--after={job_id}" for job_id in after)
    for flag, values in options.items():
        words += [f"{flag}={value}" for value in values] or [flag]
    try:
        done = subprocess.run(
            [sys.executable, "-c", _PROGRAM, *words, "--", *saved.command],
            cwd=directory,
            env=_in_callers_allocation(saved.environment, warn),
            umask=saved.umask,
            input=policy_text,
            capture_output=True,
            text=True,
            errors="backslashreplace",
        )
    except (OSError, ValueError) as error:
        raise InputError(f"`rverify run` cannot be started for it: {error}") from None

    messages = [line.removeprefix("rverify: ").removeprefix("warning: ") for line in done.stderr.splitlines()]
    if done.returncode == EXIT_ALREADY_RERUN:
        return None
    if done.returncode != 0:
        raise InputError("\n".join(messages) or f"`rverify run` exited with {done.returncode}")
    for message in messages:
        warn(message)
    return done.stdout.strip()


def _is_still_there(directory: str, values: Sequence[str] | None) -> bool:
    """Return whether the file that an option named, relative to the job's directory, can be read again."""
    if not values or values[-1] == "-":
        return False
    return can_be_read_again(os.path.join(directory, values[-1]))


def _in_callers_allocation(saved: Mapping[str, str], warn: Callable[[str], None]) -> Mapping[str, str]:
    """Return a job's environment, with the caller's Slurm or Flux allocation in place of another that it names.

    The GPUs of that other allocation may be someone else's by now.
    """
    if allocation_name(saved) == allocation_name(os.environ):
        return saved
    warn("it was not submitted from the Slurm or Flux allocation that you are in, so it gets your variables for that")
    of_saved = _allocation_variables(saved)
    kept = {name: value for name, value in saved.items() if name not in of_saved}
    return {**kept, **_allocation_variables(os.environ)}


def _allocation_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a resource manager has set. In a job, the masks are among them."""
    is_in_job = "SLURM_JOB_ID" in env or "FLUX_JOB_ID" in env
    return {
        name: value
        for name, value in env.items()
        if (name.startswith(_ALLOCATION_PREFIXES) and name != "SLURM_CONF") or (is_in_job and name in MASK_VARIABLES)
    }
