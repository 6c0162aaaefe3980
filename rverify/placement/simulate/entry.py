"""One line of a job list."""

from __future__ import annotations

from typing import NamedTuple

from rverify.placement.model.job import Job


class JobEntry(NamedTuple):
    """Copies of a job, which wait for every job named in `after` to end."""

    job: Job
    copies: int = 1
    after: tuple[str, ...] = ()
