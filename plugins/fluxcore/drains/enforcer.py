"""Keep the scheduler off the GPUs that are out of service, and off those that running jobs share.

Fluxion can leave out one GPU. For any other scheduler, and for a shared GPU, the node is drained. An admin may lift
such a drain, and the node then stays up until another of its GPUs goes out of service.
"""

from __future__ import annotations

import errno
import time
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from rverify.base.text import named_ids
from rverify.plugins.fluxcore.drains import node_drains, stored
from rverify.plugins.fluxcore.drains.fluxion import FluxionMarks, RankGpu
from rverify.plugins.fluxcore.drains.fluxion_watch import set_drains_at_unload
from rverify.plugins.fluxcore.drains.gpus_out import GpuOut, RankStates, gpus_out, read_rank_states
from rverify.plugins.fluxcore.drains.jobs import jobs_that_share_gpus
from rverify.plugins.fluxcore.drains.shell_lists import ListedGpu, ShellLists
from rverify.plugins.fluxcore.gpu_reports import announce_undrain
from rverify.plugins.fluxcore.sched.job_lookup import has_ended
from rverify.rspec.idset import IdSet


class Enforcer:
    """The GPUs to protect, and what has been done about them.

    `load_time` is when sched-rverify was last loaded. A GPU that is out of service already counts as having gone out
    at `start_time`.
    """

    def __init__(self, handle: Any, load_time: float, start_time: float) -> None:
        self._handle = handle
        self._load_time = load_time
        self._start_time = start_time
        self._broker_ranks = IdSet(range(int(handle.attr_get("size"))))  # simulated ranks cannot be drained
        self._fluxion = FluxionMarks(handle)
        self._shell_lists = ShellLists(handle)

        self.findings = stored.read_findings(handle)
        self._sharing_jobs = jobs_that_share_gpus(handle) if load_time else {}  # no other scheduler shares a GPU
        self._undrained_at: Mapping[int, float] = {}  # when an admin last lifted our drain of a rank
        self._relies_on_fluxion = False  # the last update marked the GPUs down there, and drained no node for them
        self._reasons_at_unload: Mapping[int, str] | None = None  # the drains to make if Fluxion unloads
        self._refreshed_ranks = IdSet()  # those that have asked for an update, perhaps before they count as online

        self.ranks = RankStates(None)
        self.gpus: Sequence[GpuOut] = ()
        self.out_since: Mapping[RankGpu, float] = {}
        self._read_gpus(start_time)

    @property
    def is_idle(self) -> bool:
        """Return whether no GPU is out of service or shared."""
        return not self.gpus and not self._sharing_jobs

    @property
    def protected_ranks(self) -> IdSet:
        """Return the ranks that have a GPU that is out of service or shared."""
        return IdSet(gpu.rank for gpu in self.gpus) | IdSet(self._sharing_jobs)

    def read_health(self, ranks: Iterable[int]) -> None:
        """Read the findings of these ranks again, for the next `update`."""
        self._refreshed_ranks = IdSet(ranks)
        for rank in self._refreshed_ranks:
            self.findings.pop(rank, None)
            self._shell_lists.forget(rank)
        self.findings.update(stored.read_findings(self._handle, self._refreshed_ranks))

    def poll(self) -> bool:
        """Return whether `update` has work that no message announces: shared jobs ended, or Fluxion came or went."""
        has_work = False
        for rank, job_ids in list(self._sharing_jobs.items()):
            # One job that still runs keeps the node drained, so the others need not be asked about.
            while job_ids and has_ended(self._handle, job_ids[-1]):
                job_ids.pop()
            if not job_ids:
                del self._sharing_jobs[rank]
                has_work = True
        if self._has_lost_marks:
            has_work = True
        elif self.gpus and self.ranks.r and not self._relies_on_fluxion:
            self._fluxion.attach()
            has_work = has_work or self._fluxion.is_loaded
        return has_work

    def drain_nodes(self) -> None:
        """Drain every node that has a GPU to protect, as when it is not known which scheduler comes next."""
        self._drain(self._node_reasons(self.gpus))

    def update(self) -> None:
        """Take out what has gone out of service, and give back what has returned.

        The shells hear of a GPU after it is taken out and before it is given back, since they end a job that was given
        one on their list.
        """
        self._read_gpus(time.time())
        reasons_at_unload = self._without_drained_by_others(self._node_reasons(self.gpus))
        if reasons_at_unload != self._reasons_at_unload:
            set_drains_at_unload(self._handle.attr_get("local-uri"), reasons_at_unload)
            self._reasons_at_unload = reasons_at_unload
        if self.ranks.r and (self.gpus or self._fluxion.has_marks):  # Fluxion answers nothing until Flux has an R
            self._fluxion.attach()
        self._relies_on_fluxion = self._mark_down_in_fluxion()
        reasons = self._node_reasons(() if self._relies_on_fluxion else self.gpus)
        self._drain(reasons)

        try:
            lists = self._lists_for_shells(ranks_we_drained=reasons.keys() & reasons_at_unload.keys())
            self._shell_lists.update(lists, skip=self.ranks.unreachable - self._refreshed_ranks)
        finally:  # one node's fault must not keep the others' GPUs out
            self._give_back(keep_drained=reasons)

    @property
    def _has_lost_marks(self) -> bool:
        """Return whether Fluxion has been unloaded since the last update marked the GPUs down."""
        return self._relies_on_fluxion and not self._fluxion.is_loaded

    def _mark_down_in_fluxion(self) -> bool:
        """Mark the GPUs down, and return whether Fluxion was there. If it refuses, drain the nodes and raise."""
        if not self._fluxion.is_loaded:
            return False
        try:
            self._fluxion.mark_down(self.out_since)
        except OSError as error:
            if error.errno == errno.ENOSYS:  # it has just been unloaded
                return False
            self.drain_nodes()
            raise
        return True

    def _give_back(self, keep_drained: Container[int]) -> None:
        """Undrain the nodes, and mark up the GPUs, that need not stay out."""
        ranks = node_drains.prepare_undrain(self._handle, keep_drained)
        if ranks and not self._has_lost_marks:
            undrain = node_drains.send_undrain(self._handle, ranks)
            # If Fluxion is unloaded just now, this undrain may arrive after the watch's drain. Its response waits for
            # the KVS, so a ping tells sooner that it has arrived.
            self._handle.rpc("resource.ping", {}).get()
            if self._has_lost_marks:
                node_drains.drain(self._handle, self._reasons_at_unload or {}, mode="update")
            undrain.get()
        if self._relies_on_fluxion and not self._has_lost_marks:
            self._fluxion.mark_up(keep=self.out_since)

    def _read_gpus(self, now: float) -> None:
        self.ranks = read_rank_states(self._handle)
        self.gpus = gpus_out(self._handle, self.ranks.r, self.findings, stored.read_drains(self._handle))
        self.out_since = {key: self.out_since.get(key, now) for key in map(_key_of, self.gpus)}

    def _node_reasons(self, gpus: Iterable[GpuOut]) -> dict[int, str]:
        """Return the reason for draining each node that has one of these GPUs, or a shared one."""
        descriptions = dict.fromkeys(self._sharing_jobs, "GPUs that running jobs share")
        for rank, gpus_of_rank in _by_rank(gpus).items():
            descriptions[rank] = _describe(gpus_of_rank)
        prefix = node_drains.TAKEOVER_PREFIX if self._load_time else node_drains.SITE_PREFIX
        return {rank: prefix + text for rank, text in descriptions.items() if rank in self._broker_ranks}

    def _without_drained_by_others(self, reasons: Mapping[int, str]) -> dict[int, str]:
        current = node_drains.current_drains(self._handle) if reasons else {}
        others = {rank for rank, reason in current.items() if not node_drains.is_ours(reason)}
        return {rank: reason for rank, reason in reasons.items() if rank not in others}

    def _drain(self, reasons: Mapping[int, str]) -> None:
        """Drain these ranks, or correct our reason for them, unless an admin has drained them or lifted our drain."""
        if not reasons:
            return
        current = node_drains.current_drains(self._handle)
        up = reasons.keys() - current.keys()
        new = up - self._overruled(up)
        ours = {rank for rank in reasons.keys() - up if node_drains.is_ours(current[rank])}
        outdated = {rank for rank in ours if current[rank] != reasons[rank]}
        if not new and not outdated:
            return

        history = node_drains.drain_history(self._handle)
        self._undrained_at = history.undrained_at
        overruled = self._overruled(new)
        if overruled:  # that is an undrain of the node's GPUs too, which clears their Xids
            announce_undrain(self._handle, IdSet(overruled), gpu_ids=None)
        new -= overruled
        outdated -= history.other_reasons.keys()
        node_drains.drain(self._handle, {rank: reasons[rank] for rank in new}, mode="update")
        node_drains.drain(self._handle, {rank: reasons[rank] for rank in outdated}, mode="overwrite")
        # sched-rverify stores its load time and then lifts our drains, while we drain and then read that time.
        # So if it is loading just now, at least one side sees the other's write, and no drain is left behind.
        if stored.load_time(self._handle) != self._load_time:
            node_drains.lift_drains(self._handle)

    def _overruled(self, ranks: Iterable[int]) -> set[int]:
        """Return those of these ranks whose drain an admin has lifted since its latest cause arose."""
        latest_cause: dict[int, float] = {}
        for gpu, since in self.out_since.items():
            latest_cause[gpu.rank] = max(since, latest_cause.get(gpu.rank, since))
        return {rank for rank in ranks if self._undrained_at.get(rank, 0) > latest_cause.get(rank, self._start_time)}

    def _lists_for_shells(self, ranks_we_drained: Container[int]) -> dict[int, list[ListedGpu]]:
        """Return each node's list. On `ranks_we_drained`, a job starts only if an admin lifts the drain."""
        lists: dict[int, list[ListedGpu]] = {}
        for gpu in self.gpus:
            if gpu.rank not in self._broker_ranks:
                continue
            reason = gpu.short_reason
            if gpu.is_drained:
                reason = f"drained: {reason}" if reason else "drained"
            since = None if gpu.rank in ranks_we_drained else self.out_since[_key_of(gpu)]
            lists.setdefault(gpu.rank, []).append(ListedGpu(gpu.card.id, reason, since))
        return lists


def _key_of(gpu: GpuOut) -> RankGpu:
    return RankGpu(gpu.rank, gpu.card.id)


def _by_rank(gpus: Iterable[GpuOut]) -> dict[int, list[GpuOut]]:
    gpus_by_rank: dict[int, list[GpuOut]] = {}
    for gpu in gpus:
        gpus_by_rank.setdefault(gpu.rank, []).append(gpu)
    return gpus_by_rank


def _describe(gpus: Iterable[GpuOut]) -> str:
    """Describe one node's GPUs, such as `drained GPUs 0-1 (fan); GPU 3 (gpu-lost: ...)`."""
    ids_by_cause: dict[tuple[bool, str], list[int]] = {}
    for gpu in gpus:
        ids_by_cause.setdefault((gpu.is_drained, gpu.short_reason), []).append(gpu.card.id)
    parts = []
    for (is_drained, reason), gpu_ids in ids_by_cause.items():
        text = named_ids("drained GPU" if is_drained else "GPU", IdSet(gpu_ids))
        parts.append(f"{text} ({reason})" if reason else text)
    return "; ".join(parts)
