"""Measure the GPUs one after another, so that none slows another's copies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from rverify.base.errors import RverifyError
from rverify.base.units import format_size
from rverify.local.calibrate.candidates import Candidates, why_out_of_service
from rverify.local.calibrate.gpu_job import GpuJob
from rverify.local.calibrate.records import (
    Finished,
    GpuResult,
    Queued,
    Refused,
    Running,
    Settings,
    Skipped,
    Trial,
    Tried,
)
from rverify.local.client.queue_client import QueueClient
from rverify.placement.report.records import Status
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu

_SECONDS_BETWEEN_LOOKS_AT_THE_QUEUE = 1


class CalibrationError(RverifyError):
    """The calibration cannot go on. `status` is what the command exits with."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Progress(Protocol):
    """What a calibration tells as it goes."""

    def show_note(self, gpu: Gpu, text: str) -> None:
        """Show a sentence about a GPU, such as why its job waits."""

    def show_running(self, gpu: Gpu, running: Running) -> None:
        """Show that a trial begins, or still runs."""

    def show_trial(self, gpu: Gpu, trial: Trial) -> None:
        """Show the result of a trial."""

    def show_result(self, result: GpuResult) -> None:
        """Show what has become of a GPU."""


class Calibration:
    """One run of `calibrate`. `client` must ask for one whole GPU, and `named` are the GPUs of --gpus."""

    def __init__(
        self, client: QueueClient, named: IdSet | None, settings: Settings, command: Sequence[str], progress: Progress
    ) -> None:
        self._client = client
        self._named = named
        self._candidates = Candidates(client, named)
        self._settings = settings
        self._command = command
        self._progress = progress
        self._results: list[GpuResult] = []

    def run(self) -> list[GpuResult]:
        """Return a result for each GPU of the machine, by id. Raise CalibrationError if a job is cancelled."""
        remaining = []
        for gpu in self._client.submission.node.topology.gpus:
            if skipped := self._candidates.why_not(gpu):
                self._add(skipped)
            else:
                remaining.append(gpu)
        while remaining:
            status = self._candidates.current_status()
            gpu = _first_free(remaining, status)
            remaining.remove(gpu)
            skipped = self._why_no_longer(gpu, status) if status else None
            self._add(skipped or self._measure(gpu))
        return sorted(self._results, key=lambda result: result.gpu.id)

    def _add(self, result: GpuResult) -> None:
        self._results.append(result)
        if self._named is None or result.gpu.id in self._named:
            self._progress.show_result(result)

    def _why_no_longer(self, gpu: Gpu, status: Status) -> Skipped | None:
        """Return why a GPU has stopped being a candidate, or None if it is still one."""
        return self._candidates.why_not(gpu) or why_out_of_service(gpu, status)

    def _measure(self, gpu: Gpu) -> GpuResult:
        """Queue a job for the GPU, and follow it to its end."""
        job_id = ""
        wait_code: str | None = None
        trials: list[Trial] = []
        has_started = False
        last_report: Finished | Refused | None = None
        with GpuJob(self._client, gpu.id, self._settings, self._command) as job:
            while job.exit_status is None:
                is_waiting = bool(job_id) and not has_started
                if is_waiting and (status := self._candidates.current_status()):
                    if skipped := self._why_no_longer(gpu, status):
                        return skipped
                    wait_code = self._show_why_waiting(gpu, job_id, status, wait_code)
                for report in job.read_reports(_SECONDS_BETWEEN_LOOKS_AT_THE_QUEUE):
                    if isinstance(report, Queued):
                        job_id = report.job_id
                    elif isinstance(report, Running):
                        if not has_started:
                            has_started = True
                            self._show_start(gpu, job_id)
                        self._progress.show_running(gpu, report)
                    elif isinstance(report, Trial):
                        trials.append(report)
                        self._progress.show_trial(gpu, report)
                    else:
                        last_report = report

        if isinstance(last_report, Refused):
            return self._after_refusal(gpu, last_report)
        if last_report is None or job.exit_status:
            name = f"job {job_id}" if job_id else "the job"
            message = f"{name} was ended before GPU {gpu.id} had been measured, so no policy is written"
            raise CalibrationError(message, job.exit_status or 1)
        return Tried(gpu, last_report.limit, last_report.bound, trials)

    def _after_refusal(self, gpu: Gpu, refused: Refused) -> Skipped:
        """Go on without this GPU. Raise CalibrationError if the cause is not this GPU, and none is measured yet."""
        has_measurements = any(isinstance(result, Tried) for result in self._results)
        if not refused.is_denied and not has_measurements:
            raise CalibrationError(refused.message, refused.status)
        return Skipped(gpu, refused.message.rstrip("."), is_error=True)

    def _show_why_waiting(self, gpu: Gpu, job_id: str, status: Status, shown_code: str | None) -> str | None:
        """Show why the job waits, unless that is still for the reason last shown. Return the reason's code."""
        reason = next((job.reason for job in status.jobs if job.id == job_id), None)
        if reason is None or reason.code in (shown_code, "queued"):
            return shown_code
        self._progress.show_note(gpu, f"job {job_id} waits: {reason.message}")
        return reason.code

    def _show_start(self, gpu: Gpu, job_id: str) -> None:
        self._progress.show_note(gpu, f"measuring {gpu.describe()} as job {job_id}")
        status = self._candidates.current_status()
        for shown in status.gpus if status else ():
            if shown.id == gpu.id and shown.foreign_memory:
                held = format_size(shown.foreign_memory)
                self._progress.show_note(gpu, f"other programs hold {held} of its memory, which may lower its limit")


def _first_free(gpus: Sequence[Gpu], status: Status | None) -> Gpu:
    """Return the first GPU that nothing uses, or else the first. A busy one may be free by the time it is needed."""
    busy = {shown.id for shown in status.gpus if shown.jobs or shown.foreign_memory} if status else set()
    return next((gpu for gpu in gpus if gpu.id not in busy), gpus[0])
