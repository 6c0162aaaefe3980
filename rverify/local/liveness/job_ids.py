"""The form of a job's id: 3 is the third job of a state directory, and 3.1 the first that was run within job 3."""

from __future__ import annotations

import re

JOB_ID = re.compile(r"[0-9]{1,18}(\.[0-9]{1,18}){0,15}")


def job_number(job_id: str) -> int:
    """Return a job's number in its own ledger: 1 for job 3.1."""
    return int(job_id.rpartition(".")[2])


def job_id_of(number: int, within: str | None) -> str:
    """Return the id of the job with this number, in the ledger of the runs `within` a job or else in the outermost."""
    return f"{within}.{number}" if within else str(number)
