"""Submit the Flux jobs of one job or list."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable, Iterable, Sequence

from rverify.base.errors import RverifyError
from rverify.formats.command_list import ListLine
from rverify.plugins.fluxcore.queue import records
from rverify.plugins.fluxcore.queue.connection import Connection, Reply
from rverify.plugins.fluxcore.queue.ending import HELD, cancel_all, raise_exception
from rverify.plugins.fluxcore.queue.instance import why_infeasible
from rverify.plugins.fluxcore.queue.jobspecs import (
    Jobspec,
    Template,
    dependencies,
    follow_up_jobspec,
    given_up_jobspec,
    placeholder_jobspec,
    run_jobspec,
)
from rverify.plugins.fluxcore.queue.records import Record, Service

# Flux refuses a job whose dependency can no longer be met, in one of these words.
_UNMET_DEPENDENCY = re.compile(r"dependency: after\w*: .* (never started|failed or was canceled|succeeded)$")
_MAX_DEPENDENCIES = 100  # for one final follow-up. If other runs are left when it starts, it submits another


class RefusedError(RverifyError):
    """Flux does not accept a job."""

    status = 1


class Submitter:
    """The submitter of jobs from one template. If they are `detached`, Flux itself carries on after each run."""

    def __init__(self, connection: Connection, template: Template, *, detached: bool) -> None:
        self.connection = connection
        self.settings = template.settings
        self.detached = detached
        self._template = template

    def require_feasible(self) -> None:
        """Raise RefusedError if the scheduler could never start a run. Not every instance checks that at submission."""
        example = run_jobspec(self._template, Record(records.RUN, argv=["true"]), detached=True)
        if reason := why_infeasible(self.connection, example):
            raise RefusedError(reason)

    def submit_plain_job(self, record: Record) -> int:
        """Submit the only run of a job that has no placeholder, and return its id."""
        jobspec = run_jobspec(self._template, record, detached=self.detached)
        return submit_or_cancel(self.connection, jobspec, self.settings.urgency)

    def submit_placeholder(self, record: Record) -> int:
        """Submit a placeholder, and return its id. This process is in charge of it until `hand_over`.

        Others can tell from the placeholder whether this process still lives. If it is killed, a follow-up takes over.
        """
        service = Service(f"{self.connection.user}-rverify-{os.urandom(8).hex()}", self.connection.rank)
        self.connection.call("relay.serve", service.name)
        jobspec = placeholder_jobspec(self._template, record._replace(submitter=service))
        placeholder = submit_or_cancel(self.connection, jobspec, HELD)
        follow_up = self._final_follow_up(placeholder, job_ids=[])
        self.connection.call("relay.submit-later", _submission(follow_up, self.settings.urgency))
        return placeholder

    def hand_over(self) -> None:
        """Say that the placeholder needs this process no more, since it has ended or has its follow-ups."""
        self.connection.call("relay.submit-later", None)

    def send_run(self, record: Record, on_reply: Callable[[Reply], None]) -> None:
        """Submit a run of a placeholder, and any follow-up of it. `on_reply` gets the run's id or the error."""

        def on_submitted(reply: Reply) -> None:
            if reply.error or not (self.detached and self.settings.may_run_again):
                on_reply(reply)
                return
            follow_up = Record(
                records.FOLLOW_UP, placeholder=record.placeholder, line=record.line, follows=reply.payload
            )
            # The follow-up of a job also ends its placeholder, whereas a list has one of its own for that.
            after = dependencies("afterany" if record.line is None else "afternotok", [reply.payload])
            jobspec = follow_up_jobspec(self._template, follow_up, after)
            self._send(jobspec, lambda second: on_reply(reply if is_harmless(second) else second))

        self._send(run_jobspec(self._template, record, detached=self.detached), on_submitted)

    def submit_run(self, record: Record) -> int | None:
        """Submit a run as `send_run` does, and return its id, or None if a job of `--after` has just failed."""
        replies: list[Reply] = []
        self.send_run(record, replies.append)
        self.connection.poll_until(lambda: bool(replies))
        return None if _has_unmet_dependency(replies[0]) else _id_from(replies[0])

    def submit_final_follow_up(self, placeholder: int, job_ids: Sequence[int]) -> int:
        """Submit a follow-up that ends a placeholder once these jobs have ended, and return its id."""
        jobspec = self._final_follow_up(placeholder, job_ids)
        return _id_from(_submit(self.connection, jobspec, self.settings.urgency))

    def keep_unsent(self, placeholder: int, lines: Iterable[ListLine]) -> None:
        """Keep lines of a list for `rerun`, in a job that never runs."""
        record = Record(records.UNSENT, placeholder=placeholder, lines=records.store_lines(lines))
        _submit_as_note(self.connection, placeholder_jobspec(self._template, record))

    def _final_follow_up(self, placeholder: int, job_ids: Sequence[int]) -> Jobspec:
        after = dependencies("afterany", job_ids[-_MAX_DEPENDENCIES:])
        return follow_up_jobspec(self._template, Record(records.FOLLOW_UP, placeholder=placeholder), after)

    def _send(self, jobspec: Jobspec, on_reply: Callable[[Reply], None]) -> None:
        self.connection.send("relay.submit", _submission(jobspec, self.settings.urgency), on_reply)


def submit_or_cancel(connection: Connection, jobspec: Jobspec, urgency: int) -> int:
    """Submit a job, and return its id. If one that it depends on has already failed, the job is there as cancelled."""
    reply = _submit(connection, jobspec, urgency)
    if not _has_unmet_dependency(reply):
        return _id_from(reply)
    jobspec["attributes"]["system"]["dependencies"] = []
    job_id = _id_from(_submit(connection, jobspec, HELD))
    raise_exception(connection, job_id, "dependency", reply.payload)
    return job_id


def give_up(connection: Connection, job_id: str) -> int:
    """Record that an interrupted job is cancelled, and return the id of the Flux job that says so."""
    return _submit_as_note(connection, given_up_jobspec(job_id))


def is_harmless(reply: Reply) -> bool:
    """Return whether a submission succeeded, or failed only because the job is no longer wanted."""
    return not reply.error or _has_unmet_dependency(reply)


def _has_unmet_dependency(reply: Reply) -> bool:
    return bool(reply.error and _UNMET_DEPENDENCY.search(reply.payload))


def _submit_as_note(connection: Connection, jobspec: Jobspec) -> int:
    """Submit a job only so that Flux keeps its record, and return its id."""
    job_id = _id_from(_submit(connection, jobspec, HELD))
    cancel_all(connection, [job_id])
    return job_id


def _submit(connection: Connection, jobspec: Jobspec, urgency: int) -> Reply:
    return connection.request("relay.submit", _submission(jobspec, urgency))


def _submission(jobspec: Jobspec, urgency: int) -> dict[str, object]:
    return {"jobspec": json.dumps(jobspec), "urgency": urgency}


def _id_from(reply: Reply) -> int:
    if reply.error:
        raise RefusedError(f"Flux refused the job: {reply.payload}")
    return int(reply.payload)
