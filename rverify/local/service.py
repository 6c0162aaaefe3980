"""Answer an operator's questions and commands from a state directory: `status`, `why`, `drain` and the like."""

from __future__ import annotations

import contextlib
import shlex
import time
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

from rverify.base.accounts import name_of_uid
from rverify.base.errors import InputError, RverifyError
from rverify.base.records import to_json
from rverify.formats.events import reply_of
from rverify.formats.messages import Json, answer, read_command
from rverify.local.client.lookup import directory_of_job, former_default
from rverify.local.client.node_choice import choose_node, has_leftover_node
from rverify.local.ledger import admin
from rverify.local.ledger.ledger import Ledger
from rverify.local.ledger.view import LedgerView
from rverify.local.listing.rows import current_row, last_ended
from rverify.local.liveness.job_ids import JOB_ID, job_number
from rverify.local.machine.holdings import Holding
from rverify.local.store import history
from rverify.local.store.directory import StateDirectory, has_ledger
from rverify.local.store.event_log import LogPosition
from rverify.local.store.job_record import JobRecord
from rverify.local.store.pruning import prune_if_due
from rverify.local.store.stored_ledger import DAMAGE_ERRORS
from rverify.local.system.processes import user_of
from rverify.placement.model.job import Job
from rverify.placement.model.request import Need
from rverify.placement.report.history import History, PastJob, Window
from rverify.placement.report.job_rows import ACTIVE_STATES, JobRow
from rverify.placement.report.records import FinishedJob
from rverify.placement.report.status import DriverNotes, JobNote, Reporter
from rverify.topology.drivers import processes
from rverify.topology.drivers.error_record import ErrorRecord
from rverify.topology.drivers.query import query_drivers

_SECONDS_BETWEEN_POLLS = 0.1
_FINISHED_JOBS_SHOWN = 10
_EMPTY_NEED = Need(cores=0)


class LocalService:
    """The back end of `rverify.Control` for a state directory. Flux and Slurm have one each, with the same methods."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @cached_property
    def _ledger(self) -> Ledger:
        """Open the state directory at its first use. Raise InputError if it has no ledger."""
        return Ledger(StateDirectory(self._path))

    def ask(self, question: str, arguments: Json) -> Json:
        """Answer a question such as `status` or `why`. Asking also frees what dead jobs held."""
        job_id = arguments.get("job", "")
        ledger = self._ledger_of(job_id)
        directory = ledger.directory
        _replace_leftover_node(ledger)
        prune_if_due(directory)
        view, warnings = admin.view_up_to_date(ledger)
        if question == "why" and not view.job(job_id) and (record := directory.job_files.read(job_id)):
            reply: Json = to_json(FinishedJob.of(current_row(directory, record))._replace(note=record.note))
            return reply
        finished = []
        lists = []
        if question in ("status", "overview"):
            finished = [FinishedJob.of(row) for row in last_ended(directory, _FINISHED_JOBS_SHOWN)]
            lists = [FinishedJob.of(row) for row in _active_lists(directory, view)]
        jobs = view.jobs
        job_notes = _notes_on_own_jobs(directory, view)
        for job, note in _jobs_of_other_directories(directory, view, job_id):
            jobs.append(job)
            job_notes[job.id] = note
        notes = DriverNotes({}, ledger.policy_error, job_notes, finished, warnings, lists=lists, uses=view.uses)
        return answer(Reporter(view.snapshot_with(jobs), view.now, notes=notes), question, arguments)

    def command(self, name: str, arguments: Json) -> Json:
        """Carry out a command such as `drain` or `hold`. Only the directory's owner may."""
        if name == "undrain" and not has_ledger(self._path):
            _start_ledger_for_card_errors(self._path)
        self._ledger.directory.require_owner()
        _require_no_list(self._ledger.directory, str(arguments.get("job", "")))
        _replace_leftover_node(self._ledger)
        return reply_of(admin.apply_command(self._ledger, read_command(name, arguments)))

    def move(self, arguments: Json) -> Json:
        """Refuse `pin --move`, which needs a manager that can start a job again."""
        raise InputError("only Flux can resubmit a job. Stop it, and start it again with: rverify run --pin GPU")

    def history(self, window: Window, with_requests: bool) -> History:
        """Return every user's jobs within a window of time, with those that still run."""
        view, notes = admin.view_up_to_date(self._ledger)
        layout = self._ledger.directory.layout
        jobs: list[PastJob] = []
        for uid in layout.users_with_homes():
            try:
                # The folder says whose the jobs are, whatever that user has written in them.
                jobs += (job._replace(user=name_of_uid(uid)) for job in history.read(layout.home(uid), uid, window))
            except InputError as error:
                if not layout.is_shared:
                    raise
                notes.append(f"the jobs of {name_of_uid(uid)} are left out: {error}")
        jobs += (job for job in view.jobs_missing_from_history() if window.overlaps(job.start, job.end))
        return History(jobs, view.now, notes)

    def events(self, follow: bool) -> Iterator[Json]:
        """Yield the events that are kept, and with `follow` each new one as it is logged."""
        position = LogPosition()
        end = admin.view_as_stored(self._ledger).log_end
        while True:
            yield from self._ledger.directory.events.read(position, end)
            if not follow:
                return
            position = end
            time.sleep(_SECONDS_BETWEEN_POLLS)
            if stored := self._ledger.peek():
                with contextlib.suppress(*DAMAGE_ERRORS):
                    end = LogPosition(*stored.data["log"])

    def _ledger_of(self, job_id: str) -> Ledger:
        if not JOB_ID.fullmatch(job_id):
            return self._ledger
        directory = directory_of_job(self._ledger.directory, job_id)
        if directory is self._ledger.directory:
            return self._ledger
        outermost_node = StateDirectory(directory.origin).json_files.read_setup().node if directory.within else None
        return Ledger(directory, outermost_node=outermost_node)


def _require_no_list(directory: StateDirectory, job_id: str) -> None:
    """Raise InputError if a command such as `hold` names a list. `status` shows one, but the engine knows none."""
    record = directory.job_files.read(job_id)
    if record and record.kind == "list":
        raise InputError(f"job {job_id} is a list. Name its next line, which the others follow; see: rverify jobs")


def _start_ledger_for_card_errors(path: Path) -> None:
    """Start a ledger for this machine if an Xid or an error count keeps a card out, so that it can be undrained.

    That can be so before any job has run, and a `run` that is refused stores nothing.
    """
    record = ErrorRecord()
    query_drivers(record)
    if record.uncleared():
        ledger = Ledger(StateDirectory(path, create=True))
        admin.start_ledger(ledger, choose_node(ledger))


def _replace_leftover_node(ledger: Ledger) -> None:
    """Replace a node that a run's --topology has left behind, so that a drain names a card that is really there."""
    if has_leftover_node(ledger):
        with contextlib.suppress(RverifyError, OSError):
            node = choose_node(ledger)
            if node.topology.gpus:
                admin.replace_node_if_idle(ledger, node)


def _notes_on_own_jobs(directory: StateDirectory, view: LedgerView) -> dict[str, JobNote]:
    """Return the details that the engine lacks for this directory's jobs: command, pid, and any extra reason."""
    reasons = view.extra_reasons()
    notes = {}
    for job in view.jobs:
        reason = reasons.get(job.id)
        if record := directory.job_files.read(job.id, job.user):
            notes[job.id] = JobNote(record.command, _main_pid(directory, record), reason)
        else:
            notes[job.id] = JobNote(reason=reason)
    return notes


def _jobs_of_other_directories(
    directory: StateDirectory, view: LedgerView, asked_for: str
) -> Iterator[tuple[Job, JobNote]]:
    """Yield the jobs of other state directories that are to be listed, each with its note."""
    if not view.other_jobs:
        return
    former = former_default(directory)
    running = view.running
    for job_id, holding in view.other_jobs.items():
        job = running[job_id]
        note = _note_on_other_job(holding)
        is_in_former = former is not None and former.key == holding.directory_key
        record = former.job_files.read(holding.job_id) if former and is_in_former else None
        if former and record:
            # The caller's job in its former default directory keeps its name, and its id unless that is taken.
            note = JobNote(record.command, _main_pid(former, record))
            job = job._replace(name=record.name)
            if not view.job(record.id) and job_id != asked_for:
                job = job._replace(id=record.id)
        has_own_id = job.id != job_id
        if has_own_id or job.request.need != _EMPTY_NEED:  # hide other jobs that hold nothing on this node
            yield job, note


def _note_on_other_job(holding: Holding) -> JobNote:
    if user_of(holding.pid) != holding.uid:  # its `run` has ended, or is in another PID namespace
        return JobNote()
    return JobNote(shlex.join(processes.arguments(holding.pid)), holding.pid)


def _main_pid(directory: StateDirectory, record: JobRecord) -> int | None:
    """Return the pid of a job's command, or while there is none, that of its `run`."""
    candidates = (*directory.pipes.read_processes(record.id), record.supervisor)
    return next((process.pid for process in candidates if process and process.is_alive), None)


def _active_lists(directory: StateDirectory, view: LedgerView) -> Iterator[JobRow]:
    """Yield the lists of commands that wait or run. Each has a pipe, as a job has, but is not in the queue."""
    for job_id in sorted(directory.pipes.job_ids(), key=job_number):
        record = None if view.job(job_id) else directory.job_files.read(job_id, directory.pipes.user_of(job_id))
        if record and record.kind == "list" and not record.outcome:
            row = current_row(directory, record)
            if row.state in ACTIVE_STATES:
                yield row
