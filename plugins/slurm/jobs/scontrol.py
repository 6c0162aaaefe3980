"""Ask the controller, with a time-out."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence

from rverify.base.errors import InputError, UnavailableError
from rverify.base.text import quoted

DEFAULT_TIMEOUT = 10.0
_JOB_ID = re.compile(r"[0-9]{1,10}([_+][0-9]{1,10})?")


def checked_job_id(text: str) -> str:
    if not _JOB_ID.fullmatch(text):
        raise InputError(f"{quoted(text)} is not a Slurm job id such as 123, 123_4 or 123+1")
    return text


def ask(command: Sequence[str], env: Mapping[str, str], timeout: float, what: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(
            command,
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=timeout,
        )
    except subprocess.TimeoutExpired:
        raise UnavailableError(f"Slurm's controller did not answer {what} in {timeout:g} s; is slurmctld up?") from None


def scontrol(arguments: Sequence[str], env: Mapping[str, str], timeout: float = DEFAULT_TIMEOUT) -> str:
    program = shutil.which("scontrol", path=env.get("PATH", os.defpath))
    if program is None:
        raise UnavailableError("there is no `scontrol` on PATH")
    # SCONTROL_JSON and its like would change the output.
    clean = {name: value for name, value in env.items() if not name.startswith("SCONTROL_")}
    what = f"`scontrol {' '.join(arguments[:3])}`"
    done = ask([program, *arguments], {**clean, "SLURM_TIME_FORMAT": "%s"}, timeout, what)
    if done.returncode:
        cause = (done.stderr.strip() or done.stdout.strip()).rpartition("\n")[2]
        raise (InputError if "Invalid job id" in cause else UnavailableError)(f"{what} failed: {cause}")
    return done.stdout
