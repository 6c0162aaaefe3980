"""Watch a broker's GPUs: keep its shell plugin up to date, and tell the scheduler of health and use.

The watcher is a process beside the broker, so that no driver can hold up or crash a module. It ends with the broker.
Only the outermost instance on a node asks the drivers. It leaves the answers in a file, which its descendants read.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import syslog
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import flux
from flux.job import JobID

from rverify.base.records import to_json
from rverify.plugins.fluxcore import notes, stored
from rverify.plugins.fluxcore.answers import answers_path, read_answers, write_answers
from rverify.plugins.fluxcore.broker import shell_plugin
from rverify.plugins.fluxcore.folders import LOAD
from rverify.plugins.fluxcore.gpu_reports import RESEND_EVENT, TOPIC, GpuReport, NodeReport, report_key
from rverify.topology.drivers import processes, readings
from rverify.topology.drivers.answer import Answer, Use
from rverify.topology.drivers.asking import ask_drivers
from rverify.topology.drivers.lineup import has_a_card_in_common
from rverify.topology.drivers.states import HIDDEN, LOST
from rverify.topology.drivers.usage import NOISE, tenants
from rverify.topology.model import Topology

_PERIOD, _LONGEST_PERIOD, _FILE_PERIOD = 5.0, 60.0, 0.5
_IDLE_FOR_EACH_BUSY_SECOND = 10
_REPORTS_A_SECOND = 50  # of use, from all ranks together


class ParentBroker(NamedTuple):
    uri: str
    rank: int


def start_watching(handle: Any, view: Topology, parent: ParentBroker | None, period: float | None) -> None:
    """The first report is stored before this returns, so that the scheduler never starts without it."""
    own = _answers_path(handle)
    if parent and os.path.exists(notes.note_path(*parent, "json")):
        if not os.path.exists(parents := answers_path(*parent)):
            return
        with contextlib.suppress(FileNotFoundError):
            os.unlink(own)
        os.symlink(os.path.realpath(parents), own)
        watcher = Watcher(handle, view, None)
        watcher.check()
    else:
        answers = ask_drivers()
        if not _are_of(view, answers):
            _report_as_dumped(handle, view)
            return
        watcher = Watcher(handle, view, period or _PERIOD)
        watcher.check(answers)
    watcher.go_on_in_the_background()


def main() -> None:
    given = json.load(sys.stdin)
    Watcher(flux.Flux(given["uri"]), Topology.from_dict(given["view"]), given["period"], given["seen"]).run()


class Watcher:
    """Without a `period`, it reads an ancestor's answers."""

    def __init__(self, handle: Any, view: Topology, period: float | None, seen: Sequence[str] = ()) -> None:
        self._handle, self._view, self._period = handle, view, period
        self._uri, self._rank, self._path = handle.attr_get("local-uri"), handle.get_rank(), _answers_path(handle)
        self._note = notes.read_note(self._uri, self._rank)
        self._seconds_between_reports = int(handle.attr_get("size")) / _REPORTS_A_SECOND
        self._seen = set(seen)  # cards that the driver has listed
        self._last: dict[str, Answer] = {}  # each driver's last good answer
        self._complaint = ""
        self._file_time, self._started = 0.0, time.time()
        self._sent: NodeReport | None = None
        self._sent_at = 0.0

    def go_on_in_the_background(self) -> None:
        given = {"uri": self._uri, "view": self._view.to_dict(), "period": self._period, "seen": list(self._seen)}
        command = ["flux", "python", str(LOAD / "bootstrap.py"), __name__]
        quiet = subprocess.DEVNULL
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, cwd="/", text=True, start_new_session=True
        )
        assert process.stdin is not None
        with process.stdin:
            json.dump(given, process.stdin)

    def run(self) -> None:
        handle = self._handle
        handle.event_subscribe(RESEND_EVENT)
        resend = handle.msg_watcher_create(self._resend, flux.constants.FLUX_MSGTYPE_EVENT, RESEND_EVENT)
        resend.start()
        self._timer = handle.timer_watcher_create(self._period or _FILE_PERIOD, self._tick)
        self._timer.start()
        with contextlib.suppress(OSError):  # the broker has gone
            handle.reactor_run()

    def check(self, answers: Sequence[Answer] | None = None) -> None:
        answers = self._read_file() if self._period is None else self._publish(answers or ask_drivers())
        if answers is None:
            return
        view = readings.with_live_ports(readings.with_health(self._view, answers))
        if view != self._view:
            shell_plugin.write_plugin(self._uri, view, self._note)
            self._log_changes(view)
        had_changed = [gpu.finding for gpu in view.gpus] != [gpu.finding for gpu in self._view.gpus]
        self._view = view
        report = NodeReport(self._rank, tuple(self._gpu_reports(answers)))
        is_new = self._sent is None
        if had_changed or is_new:
            health = report._replace(gpus=[GpuReport(gpu.id, gpu.finding) for gpu in report.gpus])
            stored.put(self._handle, {report_key(self._rank): to_json(report if is_new else health)})
        # Who accounts for memory in use changes with the jobs, so that is told again even if it is the same.
        is_news = report != self._sent or any((gpu.memory or 0) >= NOISE for gpu in report.gpus)
        if had_changed or is_new or (is_news and time.monotonic() - self._sent_at >= self._seconds_between_reports):
            self._send(report)

    def _tick(self, *_: Any) -> None:
        began = time.monotonic()
        try:
            self.check()
        except Exception as error:
            self._complain(f"the GPUs could not be checked: {error!r}")
        rest = min((time.monotonic() - began) * _IDLE_FOR_EACH_BUSY_SECOND, _LONGEST_PERIOD)
        self._timer.reset(after=max(self._period, rest) if self._period else _FILE_PERIOD)

    def _publish(self, answers: Sequence[Answer]) -> Sequence[Answer]:
        self._complain("; ".join(f"the {each.vendor} driver {each.failure}" for each in answers if each.failure))
        whole = readings.for_whole_node(self._note.node or self._view, answers)
        self._last = {vendor: _without_use(answer) for vendor, answer in self._last.items()}
        self._last.update((answer.vendor, self._with_vanished(answer)) for answer in whole if not answer.failure)
        current = list(self._last.values())
        write_answers(self._path, current)
        return current

    def _with_vanished(self, answer: Answer) -> Answer:
        """This process stays in its cgroup, so a card that it has seen cannot have become hidden."""
        vanished = {device.pci for device in answer.listed if device.state == HIDDEN} & self._seen
        shown = {device.pci for device in answer.listed if device.pci and device.state != HIDDEN}
        self._seen |= shown
        lost = (
            device._replace(state=LOST, problem="the driver no longer lists it")
            if device.pci in vanished - shown
            else device
            for device in answer.listed
        )
        return answer._replace(listed=tuple(lost), uuid_only=answer.uuid_only or bool(vanished - shown))

    def _read_file(self) -> Sequence[Answer] | None:
        """None if there is nothing new."""
        changed = os.stat(self._path).st_mtime
        if changed == self._file_time:
            return None
        self._file_time = changed
        answers = read_answers(self._path)
        # Before this instance started, another job had its GPUs.
        return answers if changed > self._started else list(map(_without_use, answers))

    def _gpu_reports(self, answers: Sequence[Answer]) -> Iterator[GpuReport]:
        for id_, device in readings.read_gpus(self._view, answers).items():
            use, finding = device.use or Use(), self._view.gpu(id_).finding
            yield GpuReport(self._note.id_in_r(id_), finding, use.memory, use.utilization, tenants(use, _jobs_of))

    def _send(self, report: NodeReport) -> None:
        """Another scheduler may be running, or none yet. Ours asks again when it starts."""
        self._sent, self._sent_at = report, time.monotonic()
        self._handle.rpc(f"sched-rverify.{TOPIC}", to_json(report), nodeid=0, flags=flux.constants.FLUX_RPC_NORESPONSE)

    def _resend(self, *_: Any) -> None:
        if self._sent:
            self._send(self._sent)

    def _log_changes(self, view: Topology) -> None:
        for before, now in zip(self._view.gpus, view.gpus) if self._period else ():
            if before.finding != now.finding:
                level = syslog.LOG_ERR if now.finding else syslog.LOG_NOTICE
                self._handle.log(level, f"rverify: {now.finding or f'{now.describe()} is sound again'}")
        for was, nic in zip(self._view.nics, view.nics) if self._period else ():
            if was.up and not nic.up:
                self._handle.log(syslog.LOG_WARNING, f"rverify: nic-down: {nic.name} is down, so no new job gets it")

    def _complain(self, text: str) -> None:
        if text and text != self._complaint:
            self._handle.log(syslog.LOG_ERR, f"rverify: {text}. Each GPU stays as it was last found")
        self._complaint = text


def _answers_path(handle: Any) -> str:
    return answers_path(handle.attr_get("local-uri"), handle.get_rank())


def _report_as_dumped(handle: Any, view: Topology) -> None:
    """With no driver to ask, a GPU that was lost or unhealthy in the node's file stays out."""
    rank = handle.get_rank()
    note = notes.read_note(handle.attr_get("local-uri"), rank)
    unsound = [gpu for gpu in (note.node or view).gpus if gpu.finding and gpu.id in view.gpu_ids]
    if unsound:
        report = NodeReport(rank, [GpuReport(note.id_in_r(gpu.id), gpu.finding) for gpu in unsound])
        stored.put(handle, {report_key(rank): to_json(report)})


def _are_of(view: Topology, answers: Sequence[Answer]) -> bool:
    if readings.is_this_machine(view, answers):
        return True
    if notes.GIVEN_VARIABLE in os.environ or "FLUX_HWLOC_XMLFILE_NOT_THISSYSTEM" in os.environ:
        return False
    return any(
        has_a_card_in_common(each, view.gpus) or (each.failure and each.vendor in view.vendors) for each in answers
    )


def _without_use(answer: Answer) -> Answer:
    return answer._replace(listed=tuple(device._replace(use=None) for device in answer.listed))


def _jobs_of(pid: int) -> Iterator[str]:
    """Its job in each instance around it. Anyone may read a shell's arguments; a daemon has left its shell behind."""
    shells = (each for each in processes.lineage(pid) if processes.name(each) == "flux-shell")
    words = [word for shell in shells for word in processes.arguments(shell)[-1:]]
    for word in words or filter(None, [processes.variable(pid, "FLUX_JOB_ID")]):
        with contextlib.suppress(ValueError, OSError):
            yield JobID(word).f58plain
