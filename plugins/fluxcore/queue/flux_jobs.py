"""Read single Flux jobs, from the `job-list` module and their jobspecs, and say how each has ended."""

from __future__ import annotations

import base64
import errno
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.formats.batch_options import EXIT_NOT_KNOWN, exit_status_of
from rverify.plugins.fluxcore.queue import records
from rverify.plugins.fluxcore.queue.connection import Connection
from rverify.plugins.fluxcore.queue.names import PLACEHOLDER_SUFFIX
from rverify.plugins.fluxcore.queue.records import Record
from rverify.plugins.fluxcore.rpc import LOOKUP_JSON_DECODE

_INACTIVE = 64  # the last of Flux's job states (RFC 21)
ATTRIBUTES = [
    "userid",
    "name",
    "cwd",
    "state",
    "urgency",
    "t_submit",
    "t_run",
    "t_cleanup",
    "nodelist",
    "waitstatus",
    "annotations",
    "dependencies",
    "exception_type",
    "exception_severity",
    "exception_note",
]
_STATE_BY_EXCEPTION = {
    "cancel": "cancelled",
    "dependency": "cancelled",
    "over-memory": "over-memory",
    "preempt": "preempted",
    "timeout": "timed-out",
}
# An `exec` exception has one of these notes if the job's node, or the broker of rank 0, went down under it.
_NOTE_OF_A_LOST_JOB = re.compile(r"node failure|failed to create guest ns|reattach|not recoverable")
# Flux names a job that has not met `afterok` in one of these ways.
_FAILED_DEPENDENCY = re.compile(r"dependency(?: after-success=|: afterok: job |: after: )(\S+)")
_F58_DIGITS = "123456789ABCDEFGHJKLMNPQRSTUVWXYZabcdefghijkmnopqrstuvwxyz"


class Outcome(NamedTuple):
    """The end of a job."""

    state: str  # one of `job_rows.ENDED_STATES`
    exit_status: int | None  # None if it is not known

    @property
    def status_to_exit_with(self) -> int:
        """Return the exit status, or the one that stands for an unknown one."""
        return EXIT_NOT_KNOWN if self.exit_status is None else self.exit_status


class FluxJob(NamedTuple):
    """One Flux job at one moment."""

    entry: Mapping[str, Any]  # from job-list: its "id", and those of ATTRIBUTES that it has
    record: Record | None = None  # None if it is another user's, or rverify did not submit it
    command: str = ""

    @property
    def id(self) -> int:
        """Return the job's id as a number."""
        return int(self.entry["id"])

    @property
    def role(self) -> str | None:
        """Return the role in its record."""
        return self.record.role if self.record else None

    @property
    def name(self) -> str:
        """Return its name. For a placeholder, that is the name of its list or job."""
        name: str = self.entry.get("name", "")
        return name.removesuffix(PLACEHOLDER_SUFFIX) if self.role == records.PLACEHOLDER else name

    @property
    def is_active(self) -> bool:
        """Return whether it waits, runs, or has yet to give back its resources."""
        return bool(self.entry["state"] != _INACTIVE)

    @property
    def has_started(self) -> bool:
        """Return whether it has got its resources."""
        return "t_run" in self.entry

    @property
    def memos(self) -> Mapping[str, Any]:
        """Return its memos by their keys."""
        memos: Mapping[str, Any] = self.entry.get("annotations", {}).get("user", {})
        return memos

    @property
    def exception(self) -> str | None:
        """Return the type of the exception that ended it, if one did."""
        return str(self.entry["exception_type"]) if self.entry.get("exception_severity") == 0 else None

    @property
    def note(self) -> str:
        """Return the note of the exception that ended it, if one did."""
        return str(self.entry.get("exception_note", "")) if self.exception else ""

    @property
    def cause(self) -> str:
        """Return the note, in words for a user. Flux says of a list that has failed that it has "never started"."""
        if self.record and (match := _FAILED_DEPENDENCY.match(self.note)):
            return f"it runs after job {match[1]}, which did not succeed"
        return self.note

    @property
    def outcome(self) -> Outcome | None:
        """Return how it has ended, or None if it has not. A placeholder has ended as soon as its memo says how."""
        if records.STATE_MEMO in self.memos:
            return Outcome(self.memos[records.STATE_MEMO], self.memos.get(records.EXIT_STATUS_MEMO))
        if self.is_active:
            return None
        status = self.memos.get(records.EXIT_STATUS_MEMO, _exit_status(self.entry.get("waitstatus", 0)))
        if self.exception is None:
            return Outcome("failed" if status else "done", status)
        if self._was_lost:
            return Outcome("interrupted", None)
        if state := _STATE_BY_EXCEPTION.get(self.exception):
            return Outcome(state, exit_status_of(state, status))
        return Outcome("failed", status or 1)

    @property
    def _was_lost(self) -> bool:
        """Return whether it ended because a node went down, or the instance did."""
        if self.exception == "cancel":  # a shutdown cancels the running jobs, with no note
            return records.SHUTDOWN_MEMO in self.memos and not self.note
        if self.exception == "exec":
            return _NOTE_OF_A_LOST_JOB.search(self.note) is not None
        return self.exception in ("node-failure", "scheduler-restart")

    def next_run(self) -> Record | None:
        """Return the record of the run that `--retries` or `--requeue` asks for after this one, if they do."""
        record = self.record
        outcome = self.outcome
        if not (record and record.role == records.RUN and record.settings and outcome and self.has_started):
            return None
        if not record.settings.batch.runs_again_after(outcome.state, record.retries_used):
            return None
        retries_used = record.retries_used if outcome.state == "preempted" else record.retries_used + 1
        return record._replace(run=record.run + 1, retries_used=retries_used)


class FluxJobs:
    """The jobs of one instance. A jobspec does not change, so each is looked up only once."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._known: dict[int, FluxJob] = {}

    def parse_id(self, text: str) -> int:
        """Return the number of a job id in any of Flux's forms."""
        reply = self._connection.request("relay.parse-id", text.strip())
        if reply.error or not 0 <= reply.payload < 2**63:
            raise InputError(f"expected the id of a Flux job, such as f2Ka9Bq, not {quoted(text)}")
        return int(reply.payload)

    def get(self, job_id: int) -> FluxJob:
        """Return a job, or raise InputError. job-list lags behind, so this waits until it knows a new job."""
        job = self.get_if_known(job_id)
        if job is None:
            raise InputError(f"the Flux instance has no job {format_id(job_id)}. See: rverify jobs --all --uri URI")
        return job

    def get_if_known(self, job_id: int) -> FluxJob | None:
        """Return a job, or None if there never was one with this id, Flux has purged it, or it is private."""
        reply = self._connection.request("job-list.list-id", {"id": job_id, "attrs": ATTRIBUTES})
        if reply.error in (errno.ENOENT, errno.EPERM):
            return None
        return self.with_records([reply.get()["job"]])[0]

    def get_when_ended(self, job_id: int) -> FluxJob:
        """Wait until a job is inactive, and return it."""
        self.wait_for([job_id])
        return self.get(job_id)

    def list_entries(self, *constraints: Mapping[str, Any]) -> list[Mapping[str, Any]]:
        """Return the entries of the jobs that meet all these constraints (RFC 43)."""
        request = {"max_entries": 0, "attrs": ATTRIBUTES, "constraint": {"and": constraints}}
        return list(self._connection.call("job-list.list", request)["jobs"])

    def with_records(self, entries: Sequence[Mapping[str, Any]]) -> list[FluxJob]:
        """Return the jobs of these entries."""
        new = [entry for entry in entries if entry["id"] not in self._known]
        lookups = ({"id": entry["id"], "keys": ["jobspec"], "flags": LOOKUP_JSON_DECODE} for entry in new)
        for entry, reply in zip(new, self._connection.request_all("job-info.lookup", lookups)):
            is_readable = reply.error not in (errno.EPERM, errno.ENOENT)
            self._known[entry["id"]] = _job_of(entry, reply.get()["jobspec"]) if is_readable else FluxJob(entry)
        return [self._known[entry["id"]]._replace(entry=entry) for entry in entries]

    def on_end(self, job_id: int, callback: Callable[[Mapping[str, Any]], None]) -> None:
        """Have a job's entry passed to `callback` once the job is inactive."""
        request = {"id": job_id, "attrs": ATTRIBUTES, "state": _INACTIVE}
        self._connection.send("job-list.list-id", request, lambda reply: callback(reply.get()["job"]))

    def wait_for(self, job_ids: Iterable[int]) -> None:
        """Wait until all these jobs are inactive."""
        requests = ({"id": job_id, "attrs": [], "state": _INACTIVE} for job_id in job_ids)
        for reply in self._connection.request_all("job-list.list-id", requests):
            if reply.error != errno.ENOENT:
                reply.get()

    def original_jobspec(self, job_id: int) -> dict[str, Any]:
        """Return a jobspec as it was submitted. Only this one, which is signed (RFC 39), has the environment."""
        signed = self._connection.call("job-info.lookup", {"id": job_id, "keys": ["J"], "flags": 0})["J"]
        _header, payload, _signature = signed.split(".")
        return dict(json.loads(base64.b64decode(payload).rstrip(b"\0")))


def format_id(job_id: int) -> str:
    """Return a job id in Flux's usual form (RFC 19), in ASCII.

    >>> format_id(6731191091817518)
    'fuZZybuNNy'
    """
    digits = ""
    while job_id or not digits:
        job_id, digit = divmod(job_id, len(_F58_DIGITS))
        digits = _F58_DIGITS[digit] + digits
    return "f" + digits


def _job_of(entry: Mapping[str, Any], jobspec: Mapping[str, Any]) -> FluxJob:
    record = records.read_record(jobspec)
    if record is None or record.role == records.COPY:
        command = jobspec["tasks"][0]["command"]
        return FluxJob(entry, record, command if isinstance(command, str) else shlex.join(map(str, command)))
    if record.role == records.RUN and record.line is not None:
        return FluxJob(entry, record, records.lines_of(record)[0].text)
    words = (records.decode_word(word).decode(errors="backslashreplace") for word in record.argv)
    return FluxJob(entry, record, shlex.join(words))


def _exit_status(wait_status: int) -> int:
    """Return a status of waitpid(2) as a shell reports it."""
    return 128 + os.WTERMSIG(wait_status) if os.WIFSIGNALED(wait_status) else os.WEXITSTATUS(wait_status)
