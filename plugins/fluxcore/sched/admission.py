"""Read a jobspec, and check whether this instance can accept the job at all."""

from __future__ import annotations

import errno
from functools import cached_property
from typing import Any

from flux import Flux

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError, RverifyError
from rverify.placement.model.job import Job
from rverify.placement.model.job_options import flag_of
from rverify.placement.model.jobspecs import job_from_jobspec, require_memory_units
from rverify.placement.model.request import Reason
from rverify.placement.model.users import User
from rverify.placement.schedule.view import EngineView
from rverify.plugins.fluxcore.mapper_state import NOT_OUR_MODULE, read_mapper_state
from rverify.plugins.fluxcore.sched.deferred import needs_policy
from rverify.plugins.fluxcore.sched.policy_source import PolicySource

_MODULE_RUNNING = 1  # a status in the response to module.list


class InfeasibleError(RverifyError):
    """The job can never run in this instance."""

    errno = errno.EOVERFLOW  # as Flux's own schedulers respond


class Admission:
    """The checks that a job gets both in Flux's job validator and when its alloc request arrives."""

    def __init__(self, handle: Any, engine: EngineView, policy_source: PolicySource) -> None:
        self._uri: str = handle.attr_get("local-uri")
        self._engine = engine
        self._policy_source = policy_source

    @property
    def constrained(self) -> bool:
        """Return whether this instance runs its jobs in device cgroups."""
        return self._policy_source.config.constrained

    def parse(self, job_id: str, jobspec: Any) -> Job:
        """Return the job that a jobspec describes. Raise InputError if it is wrong, or cannot work here."""
        job = job_from_jobspec(job_id, jobspec)
        need = job.request.need
        may_share = need.gpus and (need.sessions or need.fallback_sessions is not None)
        problem = self._mapper_problem() if may_share and self.constrained else None
        if problem is None:
            return job
        if need.fallback_sessions is None:
            flag = flag_of("fraction" if need.fraction else "sessions")
            cause = f"a job's device cgroup would deny it a shared GPU, since {problem}"
            raise InputError(f"{flag} cannot work here: {cause}. Ask for whole GPUs")
        # For the same cause, a job that names no share must not get one by default.
        return job._replace(request=job.request._replace(need=need._replace(sessions=0, fallback_sessions=None)))

    def require_memory_units(self, jobspec: Any, job: Job) -> None:
        """Raise InputError for a size of memory that lacks its unit."""
        require_memory_units(jobspec)
        job.request.require_memory_units(self._engine.policy)

    def must_defer(self, job: Job) -> bool:
        """Return whether the job must wait outside the engine until the policy can be read."""
        return self._policy_source.is_unreadable and needs_policy(self._engine, job.request)

    def require_feasible(self, jobspec: Any, user_id: int | None) -> None:
        """Raise InfeasibleError if the job can never run, or InputError if its jobspec is wrong.

        The limits on users are checked only with a `user_id`, which Flux's own validator gives.
        """
        job = self.parse("", jobspec)
        self.require_memory_units(jobspec, job)
        if self.must_defer(job):  # it is judged once there is a policy to judge it by
            return
        reason = self._engine.why_never(job.request)
        if reason is None and user_id is not None:
            reason = self._engine.why_not_permitted(job.request, User(user_id, name_of_uid(user_id)))
        if reason:
            raise InfeasibleError(denial_text(reason))

    def _mapper_problem(self) -> str | None:
        """Return why this broker's device mapper does not open shared GPUs, or None. Job shells check the other ranks'.

        Having no mapper is no problem. It may load after this module, and no job can start until it has.
        """
        state = read_mapper_state(self._uri)
        if state is not None:
            return state.problem
        if not self._is_mapper_running():
            return None
        state = read_mapper_state(self._uri)  # ours may have started since the first look
        return state.problem if state else NOT_OUR_MODULE

    def _is_mapper_running(self) -> bool:
        modules = self._broker.rpc("module.list").get()["mods"]
        return any(module["name"] == "sdexec-mapper" and module["status"] == _MODULE_RUNNING for module in modules)

    @cached_property
    def _broker(self) -> Any:
        """Return a second connection. On the module's own, a response would queue behind a burst of requests."""
        return Flux(self._uri)


def denial_text(reason: Reason) -> str:
    """Say why a job can never run. The text starts as that of Flux's own schedulers does, since scripts look for it."""
    return f"unsatisfiable request: {reason.code}: {reason.message}"
