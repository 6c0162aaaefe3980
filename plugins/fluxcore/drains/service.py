"""The drain service's process: its life, and the requests that it serves (see protocol.py).

A service runs until sched-rverify next loads, which it sees from a newer time in kvs.LOADED.
Flux lets only the instance's owner send a request, unless its handler allows guests.
"""

from __future__ import annotations

import contextlib
import errno
import json
import sys
import syslog
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import flux
from flux.constants import (
    FLUX_MSGTYPE_EVENT,
    FLUX_MSGTYPE_REQUEST,
    FLUX_O_NONBLOCK,
    FLUX_ROLE_OWNER,
    FLUX_ROLE_USER,
    FLUX_RPC_STREAMING,
)
from flux.core.inner import raw

from rverify.base.errors import InputError
from rverify.base.records import to_json
from rverify.plugins.fluxcore.drains import protocol, stored
from rverify.plugins.fluxcore.drains.enforcer import Enforcer
from rverify.plugins.fluxcore.drains.gpus_out import read_rank_states
from rverify.plugins.fluxcore.drains.queries import InstanceView
from rverify.plugins.fluxcore.drains.shell_lists import ShellLists
from rverify.plugins.fluxcore.gpu_reports import RESEND_EVENT
from rverify.plugins.fluxcore.sched import parent_child
from rverify.plugins.fluxcore.sched.background import BackgroundRunner, Outcome
from rverify.plugins.fluxcore.sched.policy_source import is_private_mode
from rverify.plugins.fluxcore.sched.queries import viewer_of
from rverify.plugins.fluxcore.sched.replies import errors_as_response
from rverify.plugins.fluxcore.sched.timers import CoalescingTimer
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet

_IDLE_TICK_SECONDS = 1.0
_BUSY_TICK_SECONDS = 0.25  # while a GPU is out of service or shared
_REPLACED = "sched-rverify has been loaded"


class _ChildRequest(NamedTuple):
    message: Any
    hosts: Hostlist
    known: object  # the child's list, as JSON


def main() -> None:
    """Run the service until sched-rverify is back or the broker has gone. Exit with 1 to be started again."""
    _bootstrap, _module, uri, load_time, start_time = sys.argv  # as broker/takeover.py gives them
    try:
        handle = flux.Flux(uri)
    except OSError:  # the broker has gone
        return
    try:
        handle.service_register(protocol.SERVICE).get()
        if stored.load_time(handle) == float(load_time):
            DrainService(handle, float(load_time), float(start_time)).run()
        # sched-rverify leaves such GPUs out of a job's R, so the shells need no lists. While we have the service's
        # name, no later service can have written any.
        ShellLists(handle).update({}, skip=read_rank_states(handle).unreachable)
        _unregister(handle)
    except Exception as error:
        if not _is_instance_running(handle):
            return
        if not isinstance(error, FileExistsError):
            handle.log(syslog.LOG_ERR, f"rverify: the drain service has failed: {error!r}")
        elif stored.load_time(handle) != float(load_time):  # a later service has the name, so this one is not needed
            return
        sys.exit(1)


class DrainService:
    """The handlers of the service's requests, and the triggers for the enforcer's updates."""

    def __init__(self, handle: Any, load_time: float, start_time: float) -> None:
        self._handle = handle
        self._uri = handle.attr_get("local-uri")
        self._load_time = load_time
        self._update_timer = CoalescingTimer(handle, 0, self._update)
        self._tick_timer = CoalescingTimer(handle, _IDLE_TICK_SECONDS, self._tick)
        self._enforcer = Enforcer(handle, load_time, start_time)
        self._parent = parent_child.ParentInstance(handle)
        self._background = BackgroundRunner(handle)
        self._in_background: list[Any] = []  # the requests that it has
        self._journal: Any = None  # the stream of the resource module's events
        self._changed_ranks: set[int] = set()  # those that have asked for a refresh since the last update
        self._waiting: list[tuple[Any, str | None]] = []  # requests, with the responses to send after the next update
        self._children: dict[bytes, _ChildRequest] = {}  # each child's open request, by its sender
        self._has_failed = False  # the last update
        self._last_error = ""

    def run(self) -> None:
        """Serve requests until sched-rverify is loaded."""
        self._serve("ask", self._ask, allow_guest=True)
        self._serve("command", self._command)
        self._serve(protocol.REFRESH, self._refresh)
        self._serve(protocol.GPUS_OUT, self._gpus_out, allow_guest=True)
        self._serve(parent_child.TOPIC, self._out_of_service, allow_guest=True)
        self._serve("disconnect", self._disconnect, allow_guest=True)
        # sched-rverify publishes this event as it loads.
        self._handle.event_subscribe(RESEND_EVENT)
        self._handle.msg_watcher_create(lambda *_: self._tick(), FLUX_MSGTYPE_EVENT, RESEND_EVENT).start()

        self._tick_timer.restart(0)
        self._handle.reactor_run()
        self._background.stop()
        for message, *_ in (*self._children.values(), *self._waiting):
            self._handle.respond_error(message, errno.ENOSYS, _REPLACED)
        for message in self._in_background:
            self._handle.respond_error(message, errno.ENOSYS, _REPLACED)

    def _serve(self, topic: str, handler: Callable[[Any], None], allow_guest: bool = False) -> None:
        def on_request(_handle: Any, _watcher: Any, message: Any, _argument: Any) -> None:
            with errors_as_response(self._handle, message):
                handler(message)

        rolemask = FLUX_ROLE_OWNER | FLUX_ROLE_USER if allow_guest else None
        topic = f"{protocol.SERVICE}.{topic}"
        self._handle.msg_watcher_create(on_request, FLUX_MSGTYPE_REQUEST, topic, rolemask=rolemask).start()

    # Updates.

    def _tick(self) -> None:
        with self._log_errors():
            if self._is_replaced():
                self._handle.reactor_stop()
                return
            if self._journal is None:  # its first response brings an update
                self._journal = self._handle.rpc("resource.journal", flags=FLUX_RPC_STREAMING).then(self._on_journal)
            if r := self._enforcer.ranks.r:
                self._parent.poll(r.hosts, self._update_timer.request)
            if self._enforcer.poll() or self._has_failed:
                self._update_timer.request()
        self._tick_timer.restart(_IDLE_TICK_SECONDS if self._enforcer.is_idle else _BUSY_TICK_SECONDS)

    def _on_journal(self, stream: Any) -> None:
        """Update after an event that may matter, such as an admin's undrain of a node that has a GPU out."""
        try:
            names = {event["name"] for event in stream.get()["events"]}
        except OSError:  # the resource module has been unloaded
            self._journal = None
            return
        stream.reset()
        is_end_of_backlog = not names
        if is_end_of_backlog or names & {"resource-define", "lively"} or not self._enforcer.is_idle:
            self._update_timer.request()

    def _update(self) -> None:
        """Have the enforcer update, and then respond to all who waited for that."""
        self._has_failed = True
        with self._log_errors():
            if self._is_replaced():
                self._handle.reactor_stop()
                return
            self._enforcer.read_health(self._changed_ranks)
            self._changed_ranks = set()
            self._enforcer.update()
            self._has_failed = False
            self._last_error = ""
        for message, response in self._waiting:
            if self._has_failed:
                text = f"the change is saved, but the scheduler may not have applied it: {self._last_error}"
                self._handle.respond_error(message, errno.EIO, text)
            else:
                self._handle.respond(message, response)
        self._waiting = []
        for sender in list(self._children):
            self._respond_to_child_if_changed(sender)

    def _is_replaced(self) -> bool:
        return stored.load_time(self._handle) != self._load_time

    @contextlib.contextmanager
    def _log_errors(self) -> Iterator[None]:
        """Log an exception of the block, such as while another module reloads, unless it repeats the last one."""
        try:
            yield
        except Exception as error:
            if str(error) != self._last_error and _is_instance_running(self._handle):
                self._handle.log(syslog.LOG_ERR, f"rverify: a job may get a GPU that is out of service: {error}")
            self._last_error = str(error)

    # Requests from the `rverify` command.

    def _ask(self, message: Any) -> None:
        name = _name_among(message, protocol.QUESTIONS)
        viewer = viewer_of(message, is_private_mode(self._handle.conf_get(update=True)))
        arguments = message.payload["arguments"]
        self._run_in_background(message, lambda view: view.ask(name, arguments, viewer), self._handle.respond)

    def _command(self, message: Any) -> None:
        name = _name_among(message, protocol.COMMANDS)
        arguments = message.payload["arguments"]
        self._run_in_background(message, lambda view: view.run(name, arguments), self._respond_after_update)

    def _run_in_background(
        self, message: Any, work: Callable[[InstanceView], object], respond: Callable[[Any, str], None]
    ) -> None:
        def encode() -> str:
            return json.dumps(work(InstanceView(flux.Flux(self._uri), self._enforcer)))

        def done(outcome: Outcome) -> None:
            self._in_background.remove(message)
            if outcome.errno:
                self._handle.respond_error(message, outcome.errno, outcome.text)
            else:
                respond(message, outcome.text)

        self._in_background.append(message)
        self._background.run(encode, done, caller=message.userid)

    def _respond_after_update(self, message: Any, response: str | None = None) -> None:
        self._waiting.append((message, response))
        self._update_timer.request()

    # Requests from brokers and child instances.

    def _refresh(self, message: Any) -> None:
        self._changed_ranks.add(int(message.payload["rank"]))
        self._respond_after_update(message)

    def _gpus_out(self, message: Any) -> None:
        ranks = IdSet.parse(message.payload["ranks"])
        ids_by_rank: dict[int, list[int]] = {}
        for gpu in self._enforcer.gpus:
            if gpu.rank in ranks:
                ids_by_rank.setdefault(gpu.rank, []).append(gpu.card.id)
        self._handle.respond(message, {"gpus": ids_by_rank})

    def _out_of_service(self, message: Any) -> None:
        """Keep a child's request open until its hosts' list has changed. It tells no more than `status` does."""
        request = _ChildRequest(message, Hostlist.parse(message.payload["hosts"]), message.payload["known"])
        sender = _sender_of(message)
        if sender in self._children:
            self._handle.respond_error(self._children[sender].message, errno.ENODATA, "there is a newer request")
        self._children[sender] = request
        self._respond_to_child_if_changed(sender)

    def _respond_to_child_if_changed(self, sender: bytes) -> None:
        request = self._children[sender]
        on_its_hosts = [gpu for gpu in self._enforcer.gpus if gpu.host in request.hosts]
        gpus = to_json([parent_child.OutOfService(gpu.host, gpu.card, gpu.reason) for gpu in on_its_hosts])
        if gpus != request.known:
            del self._children[sender]
            self._handle.respond(request.message, {"gpus": gpus})

    def _disconnect(self, message: Any) -> None:
        self._children.pop(_sender_of(message), None)


def _unregister(handle: Any) -> None:
    """Give up the service's name, and refuse the requests that are left. Flux would leave their senders waiting."""
    handle.service_unregister(protocol.SERVICE).get()
    with contextlib.suppress(BlockingIOError):
        while message := handle.recv(FLUX_MSGTYPE_REQUEST, flags=FLUX_O_NONBLOCK):
            handle.respond_error(message, errno.ENOSYS, _REPLACED)


def _name_among(message: Any, names: tuple[str, ...]) -> str:
    name = message.payload["name"]
    if name not in names:
        raise InputError("that takes sched-rverify, which is not loaded")
    return str(name)


def _sender_of(message: Any) -> bytes:
    return bytes(raw.flux_msg_route_first(message.handle))


def _is_instance_running(handle: Any) -> bool:
    """Return False once the instance is shutting down, when any request may fail."""
    try:
        return handle.rpc("state-machine.get").get()["state"] in ("join", "init", "quorum", "run")
    except OSError:
        return False
