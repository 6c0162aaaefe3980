"""The broker module. It speaks RFC 27 itself: `flux.scheduler.Scheduler` keeps a record for each rank, and commits each
job's R on its own.

    flux module load sched-rverify [queue-depth=N|unlimited] [log-level=LEVEL]
"""

from __future__ import annotations

import errno
import gc
import time
from collections.abc import Callable, Iterator
from typing import Any

from flux.brokermod import BrokerModule, request_handler
from flux.constants import FLUX_RPC_STREAMING
from flux.job import JobID, job_raise_async

from rverify.base.errors import InputError, RverifyError
from rverify.placement.allocate.reasons import unmatched_rules
from rverify.placement.model.controls import Controls
from rverify.placement.schedule.scheduler import Scheduler
from rverify.plugins.fluxcore import stored
from rverify.plugins.fluxcore.rpc import look_up
from rverify.plugins.fluxcore.sched.allocations import Allocations
from rverify.plugins.fluxcore.sched.inventory import Inventory
from rverify.plugins.fluxcore.sched.policies import PolicySource, for_children
from rverify.plugins.fluxcore.sched.records import running_job
from rverify.plugins.fluxcore.sched.service import ControlService, EventFeed
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import Holding, ResourceSet, grouped

_TICK_SECONDS, _ANNOTATE_SECONDS = 2.0, 0.2
_OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at Python's 700, a burst of jobs has the collector walk the queue many times
_Handler = Callable[[Any, Any], None]
_handles: Callable[..., Callable[[_Handler], _Handler]] = request_handler


class _Soon:
    """Calls a function once, however often it is asked for in the meantime."""

    def __init__(self, handle: Any, seconds: float, work: Callable[[], None]) -> None:
        self._seconds, self._work, self._is_due = seconds, work, False
        self._timer = handle.timer_watcher_create(seconds, self._fire)

    def __call__(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._timer.reset(after=self._seconds)

    def _fire(self, *_: Any) -> None:
        self._is_due = False
        self._work()


class SchedulerModule(BrokerModule):  # type: ignore[misc]
    def __init__(self, handle: Any, *arguments: str) -> None:
        super().__init__(handle, *arguments)
        self.log.level = "info"
        self._queue_mode: dict[str, Any] = {"mode": "unlimited"}
        for key, _, value in (argument.partition("=") for argument in arguments):
            if key == "log-level":
                self.log.level = value
            elif key == "queue-depth" and value.isdigit() and int(value) > 0:
                self._queue_mode = {"mode": "limited", "limit": int(value)}
            elif (key, value) != ("queue-depth", "unlimited"):
                raise InputError(f"unknown argument {key}={value}; there are queue-depth=N|unlimited and log-level")
        self._inherited = stored.get(handle, stored.INHERITED) or {}
        self._policies = PolicySource(handle.conf_get(), self._inherited.get("policy"))
        self._feed = EventFeed(handle)
        self._schedule_soon = _Soon(handle, 0, self._schedule)
        self._annotate_soon = _Soon(handle, _ANNOTATE_SECONDS, self._annotate)
        self._saved_homes: dict[str, str] = {}

    def run(self) -> None:
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        handle = self.handle
        for service in ("sched", "feasibility"):
            handle.service_register(service).get()
        self.set_running()
        acquire = handle.rpc("resource.acquire", flags=FLUX_RPC_STREAMING)
        self._start(acquire.get())
        acquire.reset()
        acquire.then(self._on_resources)
        self._adopt_running_jobs()
        handle.rpc("job-manager.sched-ready", self._queue_mode).get()
        handle.timer_watcher_create(_TICK_SECONDS, self._tick, repeat=_TICK_SECONDS).start()
        super().run()
        self._save_homes()

    def _start(self, first: Any) -> None:
        handle, r = self.handle, ResourceSet.from_dict(first["resources"])
        self._inventory = inventory = Inventory(handle, r, self._inherited.get("shares"), self._nodes_changed, self.log)
        inventory.up = IdSet.parse(first.get("up", ""))
        inventory.read_published(r.ranks | IdSet([0]))
        inventory.ask_the_rest()
        controls = stored.get(handle, stored.CONTROLS)
        self._scheduler = scheduler = Scheduler(
            inventory.nodes(),
            self._policies.policy,
            controls and Controls.from_dict(controls),
            properties=r.properties,
            on_event=self._feed.add,
        )
        self._saved_homes = (stored.get(handle, stored.HOMES) or {}).get("homes", {})
        scheduler.homes.update(self._saved_homes)
        self._allocations = Allocations(handle, scheduler, self._schedule, self._fail)
        self._allocations.expiration, self._allocations.constrained = r.expiration, self._policies.config.constrained
        self._service = ControlService(handle, scheduler, self._allocations)
        self._mark_down()
        self._warn_of_unmatched_rules()

    def _adopt_running_jobs(self) -> None:
        running = sorted(self._hello(), key=lambda job: job["id"])
        lookups = [(job, look_up(self.handle, job["id"], ["R", "jobspec"])) for job in running]
        for hello, lookup in lookups:
            flux_id = JobID(hello["id"])
            try:
                found = lookup.get()
                r, released = ResourceSet.from_dict(found["R"]), IdSet.parse(hello.get("free", ""))
                job = running_job(self._scheduler.pool, flux_id.f58plain, r, found["jobspec"], released)
            except (OSError, RverifyError) as error:
                self.log.error(f"cannot take over job {flux_id.f58plain}: {error}")
                job_raise_async(self.handle, flux_id, "scheduler-restart", 0, f"cannot take over its R: {error}")
                continue
            job.priority, job.user, job.submitted = hello["priority"], hello["userid"], hello["t_submit"]
            job.sequence = int(flux_id)
            self._scheduler.adopt(job)

    def _hello(self) -> Iterator[Any]:
        stream = self.handle.rpc("job-manager.sched-hello", {"partial-ok": True}, flags=FLUX_RPC_STREAMING)
        while True:
            try:
                yield stream.get()
            except OSError as error:
                if error.errno == errno.ENODATA:
                    return
                raise
            stream.reset()

    def _on_resources(self, future: Any) -> None:
        try:
            update = future.get()
        except OSError as error:
            self.log.error(f"stopping, because the resource module has: {error}")
            self.stop()
            return
        future.reset()
        inventory = self._inventory
        up, down, gone = (IdSet.parse(update.get(key, "")) for key in ("up", "down", "shrink"))
        inventory.up = (inventory.up | up) - down
        if update.get("expiration", -1) >= 0:
            self._allocations.expiration = update["expiration"]
        if gone:
            inventory.r = inventory.r.only(inventory.r.ranks - gone)
        if inventory.read_published(up) or gone:
            self._nodes_changed()
        inventory.ask_the_rest()
        self._mark_down()

    def _nodes_changed(self) -> None:
        self._scheduler.nodes = self._inventory.nodes()
        self._scheduler.rebuild()
        self._allocations.deny_impossible()
        self._mark_down()

    def _mark_down(self) -> None:
        inventory = self._inventory
        self._scheduler.down = (inventory.r.ranks - (inventory.up & inventory.known)).mask
        self._scheduler.apply_drains()
        self._schedule_soon()

    def _apply_policy(self) -> None:
        self._allocations.constrained = self._policies.config.constrained
        if self._policies.policy != self._scheduler.configured_policy:
            self._scheduler.configured_policy = self._policies.policy
            self._scheduler.rebuild()
            self._scheduler.emit("policy", time.time())
            self._warn_of_unmatched_rules()
            self._schedule_soon()

    def _warn_of_unmatched_rules(self) -> None:
        config = self._policies.config
        # An inherited policy is written for more nodes and GPUs than this instance has.
        for problem in unmatched_rules(self._scheduler.pool) if config.policy or config.policy_file else ():
            self.log.warning(f"policy: {problem}")

    def _schedule(self) -> None:
        if self._allocations.start_some():
            self._schedule_soon()
        self._feed.flush()
        self._annotate_soon()

    def _annotate(self) -> None:
        if self._allocations.annotate():
            self._annotate_soon()

    def _tick(self, *_: Any) -> None:
        try:
            self._policies.reread_if_changed()
        except RverifyError as error:
            self.log.error(f"the old policy stays: {error}")
        self._apply_policy()
        self._inventory.ask_the_rest()
        self._feed.flush(everyone=True)
        self._save_homes()

    def _save_homes(self) -> None:
        if self._scheduler.homes != self._saved_homes:
            self._saved_homes = dict(self._scheduler.homes)
            stored.put(self.handle, {stored.HOMES: {"version": 1, "homes": self._saved_homes}})

    def _fail(self, cause: str) -> None:
        self.log.error(cause)
        self.stop_error()

    def _answer(self, message: Any, work: Callable[[Any], Any]) -> None:
        """A request that is wrong in any way fails by itself; it must never take the scheduler with it."""
        try:
            reply = work(message.payload)
        except Exception as error:
            expected = isinstance(error, (RverifyError, OSError))
            number = getattr(error, "errno", None) or errno.EINVAL
            self.handle.respond_error(message, number, str(error) if expected else f"bad request: {error!r}")
        else:
            self.handle.respond(message, reply)

    @_handles("sched.alloc", prefix=False)
    def _alloc(self, message: Any) -> None:
        if self._allocations.request(message):
            self._schedule_soon()

    @_handles("sched.free", prefix=False)
    def _free(self, message: Any) -> None:
        payload = message.payload
        job_id = JobID(payload["id"]).f58plain
        if job_id in self._scheduler.running:
            ranks = None if payload.get("final", True) else ResourceSet.from_dict(payload["R"]).ranks
            self._scheduler.finish(job_id, time.time(), ranks)
            self._schedule_soon()

    @_handles("sched.cancel", prefix=False)
    def _cancel(self, message: Any) -> None:
        self._allocations.cancel(JobID(message.payload["id"]).f58plain)
        self._schedule_soon()

    @_handles("sched.prioritize", prefix=False)
    def _prioritize(self, message: Any) -> None:
        for flux_id, priority in message.payload.get("jobs", ()):
            if JobID(flux_id).f58plain in self._scheduler.waiting:
                self._scheduler.set_priority(JobID(flux_id).f58plain, priority)
        self._schedule_soon()

    @_handles("sched.expiration", prefix=False)
    def _expiration(self, message: Any) -> None:
        def move(payload: Any) -> None:
            if payload["expiration"] < 0:
                raise InputError(f"invalid expiration {payload['expiration']}")
            if JobID(payload["id"]).f58plain in self._scheduler.running:
                self._scheduler.set_end(JobID(payload["id"]).f58plain, payload["expiration"] or None)
                self._schedule_soon()

        self._answer(message, move)

    @_handles("sched.resource-status", prefix=False, allow_guest=True)
    def _resource_status(self, message: Any) -> None:
        r, jobs = self._inventory.r, self._scheduler.running.values()
        held: dict[int, Holding] = {}
        for grant in (grant for job in jobs for grant in job.grants if grant.rank in r.ranks):
            cores, gpus = held.get(grant.rank, Holding())
            held[grant.rank] = Holding(cores | grant.cores, gpus | IdSet(grant.gpus))
        allocated = ResourceSet(grouped((IdSet([rank]), h) for rank, h in held.items()), r.hosts_of(IdSet(held)))
        sets = {"all": r, "allocated": allocated, "down": r.only(IdSet.from_mask(self._scheduler.down))}
        self.handle.respond(message, {name: resources.to_dict() for name, resources in sets.items()})

    @_handles("feasibility.check", prefix=False, allow_guest=True)
    def _feasibility(self, message: Any) -> None:
        def judge(payload: Any) -> None:
            reason = self._allocations.infeasible(payload["jobspec"])
            if reason:
                raise _Infeasible(f"unsatisfiable request: {reason.code}: {reason.message}")

        self._answer(message, judge)

    @_handles("check", allow_guest=True)
    def _check(self, message: Any) -> None:
        """As `feasibility.check`, but only this scheduler answers."""
        self._feasibility(message)

    @_handles("config-reload")
    def _config_reload(self, message: Any) -> None:
        self._answer(message, self._policies.reconfigure)
        self._apply_policy()

    @_handles("policy", allow_guest=True)
    def _policy(self, message: Any) -> None:
        self.handle.respond(message, for_children(self._scheduler.policy))

    @_handles("ask", allow_guest=True)
    def _ask(self, message: Any) -> None:
        self._answer(message, lambda payload: self._service.ask(payload["name"], payload["arguments"]))

    @_handles("command")  # Flux lets only the instance's owner through
    def _command(self, message: Any) -> None:
        self._answer(message, lambda payload: self._service.command(payload["name"], payload["arguments"]))
        self._schedule_soon()

    @_handles("events", allow_guest=True)
    def _events(self, message: Any) -> None:
        try:
            self._feed.request(message)
        except (ValueError, TypeError, AttributeError) as error:
            self.handle.respond_error(message, errno.EPROTO, f"bad request: {error!r}")

    @_handles("stats-get", allow_guest=True)
    def _stats(self, message: Any) -> None:
        counts = {"pending_jobs": len(self._scheduler.waiting), "running_jobs": len(self._scheduler.running)}
        self.handle.respond(message, {**counts, "node_kinds": len(self._scheduler.pool.index.kinds)})


class _Infeasible(RverifyError):
    errno = errno.EOVERFLOW  # what Flux's own schedulers answer
