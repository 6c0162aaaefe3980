"""Find the state directory that has a given job.

That need not be the caller's default. Job 3.1 is in the directory within job 3. And once `init --group` has made the
machine's directory a user's default, that user's earlier jobs stay in the *former* default, which is searched too.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping
from pathlib import Path

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.local.liveness.job_ids import JOB_ID
from rverify.local.store.dependencies import Dependency
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_files import DAYS_TO_KEEP_RECORDS
from rverify.local.store.locations import MACHINE_STATE_DIR, own_state_dir
from rverify.local.store.stored_ledger import DAMAGE_ERRORS
from rverify.local.system.marks import JOB_VARIABLE, ORIGIN_VARIABLE


def enclosing_state_dir(env: Mapping[str, str]) -> Path | None:
    """Return the state directory of the outermost job that this environment is part of, or None outside a job."""
    if env.get(ORIGIN_VARIABLE) and JOB_ID.fullmatch(env.get(JOB_VARIABLE, "")):
        return Path(env[ORIGIN_VARIABLE])
    return None


def directory_of_job(directory: StateDirectory, job_id: str) -> StateDirectory:
    """Return the directory in which a job is to be found, starting from this one. Raise InputError for a bad id."""
    number, at_sign, _ = job_id.partition("@")
    if at_sign and JOB_ID.fullmatch(number):
        raise InputError(f"job {quoted(job_id)} is job {number} of another state directory; name that with --state-dir")
    if not JOB_ID.fullmatch(job_id):
        raise InputError(f"expected a job id such as 12, not {quoted(job_id)}; see: rverify status")
    numbers = job_id.split(".")
    directory = _present_or_former(directory, numbers[0])
    for depth in range(1, len(numbers)):
        parent = directory.job_files.read(".".join(numbers[:depth]))
        if parent is None or not os.path.exists(directory.job_files.path(parent.id, "within", parent.user)):
            raise unknown_job_error(job_id)
        directory = directory.inside(parent.id, parent.user)
    return directory


def find_dependency(directory: StateDirectory, job_id: str) -> Dependency:
    """Return the job that `--after` names, starting from this directory. Raise InputError if it is not on record."""
    found_in = directory_of_job(directory, job_id)
    record = found_in.job_files.read(job_id, found_in.pipes.user_of(job_id))
    if record is None:
        raise unknown_job_error(job_id)
    return Dependency(found_in, record)


def former_default(directory: StateDirectory) -> StateDirectory | None:
    """Return the directory that was the caller's default before this one, if there is any."""
    if directory.path != MACHINE_STATE_DIR or not os.path.exists(own_state_dir() / "node.json"):
        return None
    try:
        return StateDirectory(own_state_dir())
    except InputError:
        return None


def first_unused_number(directory: StateDirectory) -> int:
    """Return the former default directory's next job number, or 1. Starting there keeps the caller's ids unique."""
    former = former_default(directory)
    with contextlib.suppress(InputError, *DAMAGE_ERRORS):
        if former and (stored := former.json_files.read_ledger()):
            return stored.next_id
    return 1


def unknown_job_error(job_id: str) -> InputError:
    """Return the error for an id that no job has."""
    kept = f"a job is kept for {DAYS_TO_KEEP_RECORDS} days"
    advice = "see: rverify status, or rverify jobs --all"
    return InputError(f"there is no job {quoted(job_id)} in the queue or on record ({kept}); {advice}")


def _present_or_former(directory: StateDirectory, job_id: str) -> StateDirectory:
    """Return the former default if the caller had this job id there, unless the id is alive only in `directory`."""
    former = former_default(directory)
    if former is None or former.job_files.read(job_id, os.geteuid()) is None:
        return directory
    if directory.liveness().is_alive(job_id) and not former.liveness().is_alive(job_id):
        return directory
    return former
