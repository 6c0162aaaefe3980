"""What `rverify status`, `drain` and the other commands talk to. Controls are on disk before they are confirmed."""

from __future__ import annotations

import errno
import os
import time
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any

from flux.constants import FLUX_KVS_SYNC
from flux.job import JobID

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.placement.model.controls import Controls
from rverify.placement.report.status import answer
from rverify.placement.schedule.commands import Operator
from rverify.placement.schedule.scheduler import Event, Scheduler
from rverify.plugins.fluxcore import stored
from rverify.plugins.fluxcore.sched.allocations import Allocations

_MOST_EVENTS = 10_000
_INACTIVE = 64


class EventFeed:
    """The latest events. A reader asks for those after the last that it had, and is kept waiting if there are none."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._events: deque[Event] = deque(maxlen=_MOST_EVENTS)
        self._count = 0
        self._epoch = os.urandom(4).hex()  # tells readers that the module was reloaded
        self._waiting: list[tuple[Any, int]] = []

    def add(self, event: Event) -> None:
        self._events.append(event)
        self._count += 1

    def request(self, message: Any) -> None:
        payload = message.payload
        after = int(payload.get("after", 0)) if payload.get("epoch") == self._epoch else 0
        if payload.get("wait") and after >= self._count:
            self._waiting.append((message, after))
        else:
            self._respond(message, after)

    def flush(self, everyone: bool = False) -> None:
        """`everyone` is for a timer, so that the requests of readers that have gone do not pile up."""
        if self._waiting and (everyone or self._waiting[0][1] < self._count):
            for message, after in self._waiting:
                self._respond(message, after)
            self._waiting = []

    def _respond(self, message: Any, after: int) -> None:
        fresh = list(islice(reversed(self._events), max(self._count - after, 0)))[::-1]
        self._handle.respond(message, {"epoch": self._epoch, "after": self._count, "events": fresh})


class ControlService:
    def __init__(self, handle: Any, scheduler: Scheduler, allocations: Allocations) -> None:
        self._handle, self._scheduler, self._allocations = handle, scheduler, allocations

    def ask(self, question: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return answer(self._scheduler, time.time(), question, self._with_known_job(arguments))

    def command(self, name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
        scheduler, before = self._scheduler, self._scheduler.controls.to_dict()
        operator = Operator(scheduler, time.time())
        if name == "pin" and "jobspec" in arguments:  # a copy that is held at urgency 0, so is not here yet
            request = self._allocations.parse("", arguments["jobspec"]).request
            pin = operator.checked_pin(request, arguments["hosts"], arguments["gpus"], arguments["wait"])
            reply = {"job": _plain_id(arguments["job"]), **pin}
            scheduler.controls.jobs[reply["job"]] = {"pin": pin}
            scheduler.emit("pin", time.time(), **reply)
        else:
            reply = operator.run(name, self._with_known_job(arguments))
        try:
            self._forget_ended_jobs()
            self._save()
        except OSError:
            vars(scheduler.controls).update(vars(Controls.from_dict(before)))
            scheduler.rebuild()
            raise
        if "job" not in arguments:
            self._allocations.annotate_all_again()
        return reply

    def _with_known_job(self, arguments: Mapping[str, Any]) -> Mapping[str, Any]:
        if "job" not in arguments:
            return arguments
        job_id = _plain_id(arguments["job"])
        if job_id not in self._scheduler.waiting and job_id not in self._scheduler.running:
            raise InputError(f"job {job_id} is not with the scheduler: {self._whereabouts(job_id)}")
        return {**arguments, "job": job_id}

    def _whereabouts(self, job_id: str) -> str:
        job = self._listed(job_id)
        if job is None or job["state"] == _INACTIVE:
            return "there is no such job" if job is None else "it has ended"
        if job.get("dependencies"):
            return f"it waits for {', '.join(job['dependencies'])}"
        if job.get("urgency") == 0:
            return f"it is held at urgency 0. Let it go with: flux job urgency {job_id} default"
        return "it was only just submitted, or its Flux queue is stopped. See: flux queue status"

    def _listed(self, job_id: str) -> Any:
        request = {"id": int(JobID(job_id)), "attrs": ["state", "urgency", "dependencies"]}
        try:
            return self._handle.rpc("job-list.list-id", request).get()["job"]
        except FileNotFoundError:
            return None

    def _forget_ended_jobs(self) -> None:
        """Flux also withdraws a job when its queue stops or it shuts down, so a cancel alone does not end a pin."""
        controls = self._scheduler.controls.jobs
        for job_id in [job_id for job_id in controls if job_id not in self._scheduler.waiting]:
            job = self._listed(job_id)
            if job is None or job["state"] == _INACTIVE:
                del controls[job_id]

    def _save(self) -> None:
        values = {stored.CONTROLS: self._scheduler.controls.to_dict()}
        try:
            stored.put(self._handle, values, FLUX_KVS_SYNC)
        except OSError as error:
            if error.errno != errno.ENOSYS:  # an instance without a backing store has no disk to wait for
                raise
            stored.put(self._handle, values)


def _plain_id(text: object) -> str:
    try:
        return str(JobID(str(text)).f58plain)
    except (ValueError, OSError):
        raise InputError(f"{quoted(text)} is not a Flux job id") from None
