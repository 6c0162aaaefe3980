"""A job, as the engine and its drivers pass it around."""

from __future__ import annotations

from typing import NamedTuple

from rverify.placement.model.policy import Policy
from rverify.placement.model.request import Grant, Request
from rverify.placement.model.users import User

DEFAULT_PRIORITY = 16
EXPEDITED = 2**32 - 1  # what Flux gives a job of the highest urgency
BELOW_ANY_PRIORITY = -(1 << 62)


class Job(NamedTuple):
    """A waiting, running or finished job. Times are in seconds on the caller's clock."""

    id: str
    request: Request
    name: str = "job"
    priority: int = DEFAULT_PRIORITY
    duration: float | None = None  # the time limit; without one, the job's end is not known
    affinity: str | None = None  # a key; jobs with the same key are placed near each other
    affinity_required: bool = False  # wait, rather than run away from where the key last ran
    submitted: float = 0
    user: int | None = None  # the uid, where the manager has one
    slots_per_node: int = 1  # as Flux counts them, when the request is for nodes
    sequence: int = 0  # the order of submission, unique among jobs; the engine numbers a job that has none
    start: float | None = None
    end: float | None = None  # for a running job, when it reaches its time limit
    grants: tuple[Grant, ...] = ()
    user_name: str | None = None
    preemptible_after: float | None = None  # once it has run this long, a job of higher priority may end it
    preempted_for: str | None = None  # the job for which this one has been told to end
    victims: tuple[str, ...] = ()  # the jobs that were told to end for this one
    may_preempt: bool = True  # False for a job that always waits its turn, as that of `calibrate` does

    @property
    def owner(self) -> User:
        """Return the user who submitted the job."""
        return User(self.user, self.user_name)

    def priority_under(self, policy: Policy) -> int:
        """Return the job's priority plus that of its job type. An expedited job's priority is returned unchanged."""
        if self.priority >= EXPEDITED:
            return self.priority
        return self.priority + policy.job_type(self.request.need.type).priority

    def priority_to_preempt(self, policy: Policy) -> int:
        """Return the priority that a running job must be below, for this one to preempt it."""
        return self.priority_under(policy) if self.may_preempt else BELOW_ANY_PRIORITY
