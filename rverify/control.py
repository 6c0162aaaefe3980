"""Watch and control a Flux instance or a state directory from Python, or watch a Slurm cluster.

    control = connect(state_dir="/var/tmp/gpus")
    for event in control.events(follow=True):
        if event["event"] == "submit":
            control.pin(event["job"], gpus="0", wait=True)

A method that returns a `Reply` returns what the command of the same name prints with --json.
"""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

from rverify.base.errors import InputError
from rverify.base.files import FilePath
from rverify.base.records import from_json, to_json
from rverify.local.service import LocalService
from rverify.local.store.locations import STATE_DIR_VARIABLE, default_state_dir
from rverify.placement.model.policy import parse_ids
from rverify.placement.report.history import History, Window
from rverify.placement.report.overview import Overview, StatusMetrics
from rverify.plugins.fluxcore.client.service import FluxService
from rverify.topology.model import Topology

Reply = dict[str, Any]


class _Service(Protocol):
    """The back end of a `Control`: a state directory, a Flux instance or a Slurm cluster."""

    def ask(self, question: str, arguments: Reply) -> Reply:
        """Answer a question, such as `status` or `why`."""

    def command(self, name: str, arguments: Reply) -> Reply:
        """Carry out a command, such as `drain` or `hold`."""

    def move(self, arguments: Reply) -> Reply:
        """Cancel a running job, and submit it again with a pin."""

    def events(self, follow: bool) -> Iterator[Reply]:
        """Yield the recent decisions, and with `follow` each new one."""

    def history(self, window: Window, with_requests: bool) -> History:
        """Return the jobs within a window of time."""


class Control:
    """An operator's handle on one queue. Get one from `connect`.

    `hosts` is a hostlist, and may be left out where there is one node. `gpus` is an id, a list, or text such as `0-2`.
    """

    def __init__(self, service: _Service) -> None:
        self._service = service

    def status(self, hosts: str | None = None, *, max_jobs: int | None = None) -> Reply:
        """Return the nodes, the GPUs, the running jobs, and up to `max_jobs` waiting ones in scheduling order."""
        return self._service.ask("status", {"hosts": hosts, "max_jobs": max_jobs})

    def _overview(self, hosts: str | None, max_jobs: int | None) -> Overview:
        """Return the condensed status that `rverify status` prints as text."""
        return from_json(Overview, self._service.ask("overview", {"hosts": hosts, "max_jobs": max_jobs}))

    def _figures(self, hosts: str | None) -> StatusMetrics:
        """Return the numbers that `rverify status --prometheus` prints."""
        return from_json(StatusMetrics, self._service.ask("figures", {"hosts": hosts}))

    def why(self, job: str | int) -> Reply:
        """Return why a job waits, where it runs, or how it ended."""
        return self._service.ask("why", {"job": str(job)})

    def topology(self, host: str) -> Topology:
        """Return the topology of one node."""
        return Topology.from_dict(self._service.ask("topology", {"host": host}))

    def events(self, *, follow: bool = False) -> Iterator[Reply]:
        """Yield the recent decisions, and with `follow` each new one as it is made."""
        return self._service.events(follow)

    def usage(self, by: str = "user", *, since: object = None, until: object = None) -> Reply:
        """Return GPU time, use and waits by user, account, job, gpu or type. Times are dates, or ages such as `7d`."""
        from rverify.formats.dates import parse_moment
        from rverify.placement.report.usage import GROUPINGS, usage_of

        if by not in GROUPINGS:
            raise InputError(f"usage is by {', '.join(GROUPINGS)}, not by {by!r}")
        now = time.time()
        start = None if since is None else parse_moment(since, now)
        end = None if until is None else parse_moment(until, now)
        window = Window(start, end)
        return dict(to_json(usage_of(self._history(window, with_requests=False), by, window)))

    def _history(self, window: Window, with_requests: bool) -> History:
        """Return the jobs within a window of time. `with_requests` also fetches what each asked for."""
        return self._service.history(window, with_requests)

    def drain(self, hosts: str | None = None, gpus: object = None, *, reason: str = "") -> Reply:
        """Start no new job on these nodes, or on these GPUs of them. Running jobs go on."""
        return self._service.command("drain", {"hosts": hosts, "gpus": _id_text(gpus), "reason": reason})

    def wait_until_idle(self, hosts: str, gpus: object = None) -> None:
        """Block until no job runs on these nodes, or on these GPUs of them."""
        while self._service.ask("draining", {"hosts": hosts, "gpus": _id_text(gpus)})["jobs"]:
            time.sleep(0.25)

    def undrain(self, hosts: str | None = None, gpus: object = None) -> Reply:
        """Let jobs start again on drained nodes or GPUs."""
        return self._service.command("undrain", {"hosts": hosts, "gpus": _id_text(gpus)})

    def pause(self) -> Reply:
        """Start no job until `resume`. Jobs can still be submitted."""
        return self._service.command("pause", {})

    def resume(self) -> Reply:
        """Start jobs again after `pause`."""
        return self._service.command("resume", {})

    def set(self, settings: Mapping[str, Any], *, reset: bool = False) -> Reply:
        """Override the policy with live settings, written as a policy. `reset` first drops all earlier settings."""
        from rverify.formats.policy_file import parse_policy

        parsed = parse_policy(dict(settings), "the settings")
        valid = {key: value for key, value in parsed.data.items() if key != "version"}
        return self._service.command("set", {"settings": valid, "reset": reset})

    def hold(self, job: str | int) -> Reply:
        """Keep a waiting job from starting until `release`."""
        return self._service.command("hold", {"job": str(job)})

    def release(self, job: str | int) -> Reply:
        """Lift a job's hold, or else its pin. Under semi-automatic scheduling, approve it."""
        return self._service.command("release", {"job": str(job)})

    def pin(
        self, job: str | int, hosts: str | None = None, gpus: object = None, *, wait: bool = False, move: bool = False
    ) -> Reply:
        """Place a waiting job on these nodes or GPUs, ahead of the queue.

        With `wait`, it queues for the place if that is full. With `move`, a running Flux job is cancelled and
        resubmitted there.
        """
        arguments = {"job": str(job), "hosts": hosts, "gpus": _id_text(gpus), "wait": wait}
        return self._service.move(arguments) if move else self._service.command("pin", arguments)


def connect(*, state_dir: FilePath | None = None, uri: str | None = None, slurm: bool = False) -> Control:
    """Connect to a state directory, a Flux instance, or a Slurm cluster. Slurm can only be watched.

    With none given, it takes RVERIFY_STATE_DIR; else the enclosing Flux instance; else the default state directory
    if `rverify run` has used it; else the system's Slurm or Flux.
    """
    if uri is not None:
        return Control(FluxService(uri))
    named = state_dir or os.environ.get(STATE_DIR_VARIABLE)
    default = default_state_dir(os.environ)
    is_in_flux = bool(os.environ.get("FLUX_URI"))
    is_undecided = not named and not is_in_flux and not default.exists()
    if slurm or (is_undecided and shutil.which("scontrol")):
        from rverify.plugins.slurm.watch.service import SlurmService, slurm_manages_cluster

        if slurm or slurm_manages_cluster(os.environ):
            return Control(SlurmService(os.environ))
    if named:
        return Control(LocalService(Path(named)))
    if is_in_flux or (is_undecided and shutil.which("flux")):
        return Control(FluxService())
    return Control(LocalService(default))


def _id_text(gpus: object) -> str | None:
    return None if gpus is None else str(parse_ids(gpus))
