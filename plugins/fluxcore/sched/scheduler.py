"""Connect the scheduler's parts: turn each change into a command for the engine, and decide when a pass runs.

A "pass" is one `Schedule` command, in which the engine starts and preempts what it can. Anything that may let a job
start calls `request_pass`. The pass runs once the reactor has handled the messages at hand, so a burst shares one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rverify.base.accounts import has_account
from rverify.formats.stored_controls import read_controls, write_controls
from rverify.placement.allocate.unmatched import unmatched_rules
from rverify.placement.model.controls import Controls, PolicyData
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.unknown_users import users_without_accounts
from rverify.placement.schedule import commands
from rverify.placement.schedule.snapshot import Snapshot
from rverify.plugins.fluxcore import kvs
from rverify.plugins.fluxcore.drains.node_drains import lift_drains
from rverify.plugins.fluxcore.sched.admin_commands import AdminCommands
from rverify.plugins.fluxcore.sched.admission import Admission
from rverify.plugins.fluxcore.sched.affinity import AffinityStore
from rverify.plugins.fluxcore.sched.alloc_requests import AllocRequests
from rverify.plugins.fluxcore.sched.conditions import changed_conditions
from rverify.plugins.fluxcore.sched.engine_driver import EngineDriver
from rverify.plugins.fluxcore.sched.estimates import StartEstimator
from rverify.plugins.fluxcore.sched.gpu_readings import GpuReadings
from rverify.plugins.fluxcore.sched.hello import running_jobs
from rverify.plugins.fluxcore.sched.housekeeping import Housekeeping
from rverify.plugins.fluxcore.sched.inventory import Inventory
from rverify.plugins.fluxcore.sched.parent_child import ChildInstances, ParentInstance
from rverify.plugins.fluxcore.sched.policy_source import PolicyCallback, PolicySource
from rverify.plugins.fluxcore.sched.preemptions import Preemptions
from rverify.plugins.fluxcore.sched.timers import CoalescingTimer
from rverify.rspec.idset import IdSet
from rverify.rspec.resource_set import ResourceSet

_TICK_SECONDS = 2.0
_ANNOTATION_DELAY_SECONDS = 0.2
_NO_POLICY = "no GPU job starts until the policy can be read"


class Scheduler:
    """The engine and the parts that supply its input. Build it, then call `recover`, then `start`.

    `acquired` is the first response to `resource.acquire`. `inherited_shares` is as `Inventory` takes it.
    """

    def __init__(
        self,
        handle: Any,
        log: Any,
        acquired: Mapping[str, Any],
        *,
        inherited_shares: Any,
        policy_source: PolicySource,
        parent: ParentInstance,
        affinity: AffinityStore,
        on_fatal_error: Callable[[str], None],
    ) -> None:
        self._handle = handle
        self._log = log
        self._policy_source = policy_source
        self._parent = parent
        self._affinity = affinity
        self._pass_timer = CoalescingTimer(handle, 0, self._run_pass)
        self._preemption_timer = CoalescingTimer(handle, 0, self._run_pass)
        self._annotation_timer = CoalescingTimer(handle, _ANNOTATION_DELAY_SECONDS, self._annotate)

        r = ResourceSet.from_dict(acquired["resources"])
        self.inventory = Inventory(handle, r, inherited_shares, self._on_nodes_changed, log)
        self.inventory.update(acquired)
        nodes = self.inventory.nodes()
        controls = _load_controls(handle, NodeTable(nodes))
        snapshot = Snapshot(
            nodes, policy_source.policy, controls, properties=r.properties, last_host_of_key=affinity.saved
        )
        self._driver = EngineDriver(handle, snapshot)
        self.engine = self._driver.engine
        self.event_log = self._driver.event_log
        self.job_watch = self._driver.job_watch

        self.children = ChildInstances(handle, self.engine)
        self.gpu_readings = GpuReadings(handle, self.engine, self.job_watch, self._on_readings)
        self.admission = Admission(handle, self.engine, policy_source)
        self._preemptions = Preemptions(handle, self._driver, policy_source, self.admission)
        self._estimator = StartEstimator(handle, self.engine, self._annotation_timer.request)
        self.housekeeping = Housekeeping(handle, self._annotation_timer.request)
        self.alloc_requests = AllocRequests(
            handle,
            self._driver,
            self.inventory,
            self.admission,
            self._preemptions,
            run_pass=self._run_pass,
            on_fatal_error=on_fatal_error,
        )
        self.admin_commands = AdminCommands(
            handle, self._driver, self.inventory, self.admission, self.alloc_requests, self._update_down_ranks
        )

        self._update_down_ranks()
        if policy_source.error:
            log.error(f"{_NO_POLICY}: {policy_source.error}")
        self._warn_of_unmatched_rules()

    # Start and stop.

    def recover(self) -> None:
        """Rebuild the state from before this module was loaded: running jobs, preemptions and the GPUs' health."""
        for job in running_jobs(self._handle, self.engine, self.release, self._log):
            self._driver.apply(commands.Adopt(self._preemptions.marked_if_preempted(job)))
        self._preemptions.resume()

        self.gpu_readings.load_stored(self.inventory.r.ranks)
        if self._parent.out_of_service:
            self._update_conditions()
        self.gpu_readings.request_resend()

        if self.inventory.down:
            self._lift_takeover_drains()
            self._update_down_ranks()

    def start(self) -> None:
        """Start the periodic work."""
        self._poll_parent()
        self._handle.timer_watcher_create(_TICK_SECONDS, self._tick, repeat=_TICK_SECONDS).start()

    def stop(self) -> None:
        """End the background processes."""
        self._estimator.stop()
        self._policy_source.stop()

    def has_gpus_to_protect(self) -> bool:
        """Return whether any GPU is drained, unhealthy or shared, which another scheduler would not see."""
        if self.engine.controls.drained_gpus or self._parent.out_of_service:
            return True
        if any(gpu.problem for gpus in self.gpu_readings.conditions.values() for gpu in gpus.values()):
            return True
        grants = (grant for job in self.engine.running.values() for grant in job.grants)
        return any(share.sessions for grant in grants for share in grant.shares)

    def save_affinity(self) -> None:
        """Store the last host of each affinity key, if any has changed."""
        self._affinity.save(self.engine.last_host_of_key)

    def _tick(self, *_: Any) -> None:
        """Do the periodic work, which no message triggers."""
        self._policy_source.reread_if_changed(self._on_policy_read)
        if self._policy_source.awaits_parent:
            self._parent.request_policy(self._inherit_policy)
        self.inventory.request_missing_topologies()
        self._poll_parent()
        self.event_log.respond_to_all()
        if self.engine.waiting:  # their reasons name the jobs that they wait for
            self.housekeeping.refresh()
        if self._preemptions.clean_up():
            self.request_pass()
        self.job_watch.forget_stale_readings()
        self._update_idle_jobs()
        self.save_affinity()

    # Jobs.

    def request_pass(self) -> None:
        """Schedule a pass for when the reactor has handled the messages at hand."""
        self._pass_timer.request()

    def release(self, job_id: str, ranks: IdSet | None = None) -> None:
        """Free what a running job holds on `ranks`, or everywhere. A job that is not running is ignored."""
        if job_id not in self.engine.running:
            return
        if ranks is None:
            self.children.drop_request(job_id)
            self.gpu_readings.job_ended(self.engine.running[job_id])
        self._driver.apply(commands.Finish(job_id, ranks))
        self.request_pass()

    def set_end_time(self, job_id: str, end: float | None) -> None:
        """Change when a running job must end. A job that is not running is ignored."""
        if job_id in self.engine.running:
            self._driver.apply(commands.SetEnd(job_id, end))
            self.request_pass()

    def _run_pass(self) -> None:
        if self.alloc_requests.start_jobs():
            self.request_pass()
        else:
            # No message marks the moment when a running job becomes preemptible, so a timer must.
            next_preemptible = self.engine.next_preemptible()
            if next_preemptible is not None:
                self._preemption_timer.restart(max(next_preemptible - time.time(), 0))
        self.event_log.respond_if_new()
        self._annotation_timer.request()
        self._estimator.invalidate()

    def _annotate(self) -> None:
        private = self._policy_source.private
        if self.alloc_requests.annotate(self._estimator.start_times, self.housekeeping.ended, private):
            self._annotation_timer.request()

    # Nodes and GPUs.

    def update_resources(self, update: Mapping[str, Any]) -> None:
        """Apply a later response to `resource.acquire`: ranks have gone up or down, or have left."""
        if self.inventory.update(update):
            self._on_nodes_changed()
        self.gpu_readings.load_stored(IdSet.parse(update.get("up", "")))
        self._update_down_ranks()

    def _on_nodes_changed(self) -> None:
        self._driver.apply(commands.SetNodes(self.inventory.nodes()))
        self.alloc_requests.send_denials(self._driver.apply(commands.DenyImpossible()))
        self._update_conditions()
        self._update_down_ranks()

    def _update_down_ranks(self) -> None:
        self._driver.apply(commands.SetDown(self.inventory.down))
        self.request_pass()

    def _lift_takeover_drains(self) -> None:
        """Undrain the nodes that were drained only because this module was not loaded."""
        ranks = lift_drains(self._handle)
        if ranks:
            self.inventory.mark_undrained(ranks)

    def _on_readings(self, ranks: Sequence[int]) -> None:
        self._update_conditions(ranks)
        self._update_idle_jobs()

    def _update_idle_jobs(self) -> None:
        """Tell the engine which jobs the policy's `enforce.idle` lets it preempt now."""
        ended = self.housekeeping.ended  # such a job holds its GPUs until the clean-up is over, whatever is done
        idle = {job_id: seconds for job_id, seconds in self.job_watch.idle_jobs().items() if job_id not in ended}
        if idle.keys() != self.engine.idle_jobs.keys():
            self.request_pass()
        self._driver.apply(commands.SetIdle(idle))

    def _update_conditions(self, ranks: Sequence[int] | None = None) -> None:
        """Tell the engine the present health and use of the GPUs on `ranks`, or on all ranks."""
        if ranks is None:
            ranks = list(self.engine.node_table.nodes)
        changes = changed_conditions(self.engine, ranks, self.gpu_readings.conditions, self._parent.out_of_service)
        health_changed = False
        for command in changes:
            if self._driver.apply(command):  # its only decisions are changes of health
                health_changed = True
        if health_changed:
            self.children.send_changes()
        if changes:
            self.request_pass()

    def _poll_parent(self) -> None:
        if any(group.gpus for group in self.inventory.r.groups):
            self._parent.poll(self.inventory.r.hosts, self._update_conditions)

    # The policy.

    def reconfigure(self, flux_config: Mapping[str, Any], done: PolicyCallback) -> None:
        """Take a new configuration of Flux's, and call `done` once its policy is in force or has been refused."""

        def on_policy_read(error: str | None) -> None:
            self._on_policy_read(error)
            done(error)

        was_private = self._policy_source.private
        try:
            self._policy_source.reconfigure(flux_config, on_policy_read)
        finally:
            # A pending reason names other jobs only outside private mode.
            if self._policy_source.private != was_private:
                self.alloc_requests.invalidate_annotations()
                self._annotation_timer.request()

    def _on_policy_read(self, error: str | None) -> None:
        """Put the policy that was just read into force, or log why it was refused."""
        if error:
            consequence = _NO_POLICY if self._policy_source.is_unreadable else "the old policy stays"
            self._log.error(f"{consequence}: {error}")
            return
        if self._driver.apply(commands.SetPolicy(self._policy_source.policy)):  # an unchanged policy gives no decision
            self._warn_of_unmatched_rules()
            self._update_idle_jobs()
        self.alloc_requests.submit_deferred()
        self.request_pass()

    def _inherit_policy(self, data: PolicyData) -> None:
        if self._policy_source.awaits_parent:  # an earlier response, or a policy of our own, may have come first
            self._policy_source.inherit(data)
            self._on_policy_read(None)

    def _warn_of_unmatched_rules(self) -> None:
        """Log the policy's rules that match no node, GPU or user, which are probably mistakes."""
        config = self._policy_source.config
        if not (config.policy or config.policy_file):
            return  # an inherited policy is written for more nodes and GPUs than this instance has
        policy = self.engine.policy
        for problem in (*unmatched_rules(self.engine.node_table, policy), *users_without_accounts(policy, has_account)):
            self._log.warning(f"policy: {problem}")


def _load_controls(handle: Any, node_table: NodeTable) -> Controls:
    """Read the admin's drains, holds, pins and live settings from the KVS."""
    data = kvs.get(handle, kvs.CONTROLS)
    if not data:
        return Controls()
    controls = read_controls(data, node_table)
    if data["version"] == 1:  # it names GPUs by id alone, so record now which cards have those ids
        kvs.put(handle, {kvs.CONTROLS: write_controls(controls)})
    return controls
