"""An operator's commands, as JSON in and JSON out, so that Flux and a state directory answer alike."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rverify.base.errors import InputError
from rverify.base.text import named_ids, quoted, suggestion
from rverify.placement.allocate.pool import Pool
from rverify.placement.allocate.reasons import unmatched_rules, why_never, why_not_now
from rverify.placement.model.policy import Policy, merged, parse_hosts, parse_ids
from rverify.placement.model.request import Request
from rverify.placement.report.status import draining_work, waiting_job
from rverify.placement.schedule.queue import Job
from rverify.placement.schedule.scheduler import Scheduler
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet

Reply = dict[str, Any]
COMMANDS = ("drain", "undrain", "pause", "resume", "set", "hold", "release", "pin")


class Operator:
    """Each command changes the scheduler's controls, or raises InputError and changes nothing."""

    def __init__(self, scheduler: Scheduler, now: float) -> None:
        self._scheduler, self._controls, self._now = scheduler, scheduler.controls, now

    def run(self, command: str, arguments: Mapping[str, Any]) -> Reply:
        if command not in COMMANDS:
            raise InputError(f"unknown command {quoted(command)}")
        reply: Reply = getattr(self, command)(**arguments)
        self._scheduler.emit(command, self._now, **reply)
        return reply

    def drain(self, hosts: str | None = None, gpus: str | None = None, reason: str = "") -> Reply:
        names, ids = self._targets(hosts, gpus)
        for host in names:
            if ids is None:
                self._controls.drained_nodes[host] = reason
            else:
                self._controls.drained_gpus.setdefault(host, {}).update(dict.fromkeys(map(str, ids), reason))
        self._scheduler.apply_drains()
        return {**_named(names, ids), "reason": reason, **draining_work(self._scheduler, self._now, str(names), gpus)}

    def undrain(self, hosts: str | None = None, gpus: str | None = None) -> Reply:
        """Without `gpus`, the nodes and all of their GPUs return."""
        names, ids = self._targets(hosts, gpus)
        drained = self._controls.drained_gpus
        changed = [host for host in names if host in drained]
        for host in changed:
            drained[host] = {gpu: why for gpu, why in drained[host].items() if ids is not None and int(gpu) not in ids}
            if not drained[host]:
                del drained[host]
        for host in names if ids is None else ():
            self._controls.drained_nodes.pop(host, None)
        self._scheduler.apply_drains(changed)
        return _named(names, ids)

    def pause(self) -> Reply:
        self._controls.paused = True
        return {"paused": True}

    def resume(self) -> Reply:
        self._controls.paused = False
        return {"paused": False}

    def set(self, settings: Mapping[str, Any], reset: bool = False) -> Reply:
        """Lay validated settings, written as a policy, over the configured one. `reset` drops earlier ones first."""
        scheduler = self._scheduler
        declared = scheduler.configured_policy.job_types
        for name in settings.get("job_types", ()):
            if name not in declared:
                raise InputError(f"the policy declares no job type {quoted(name)}{suggestion(name, declared)}")
        alone = Pool(scheduler.nodes, Policy.from_dict(settings))
        for problem in unmatched_rules(alone):
            raise InputError(problem.partition(": ")[2])
        combined = merged({} if reset else self._controls.settings, settings)
        if "nodes" in combined:  # a rule that a later one repeats in full has no effect left
            rules = {_outline(rule): rule for rule in combined["nodes"]}
            combined["nodes"] = [rule for rule in combined["nodes"] if rules[_outline(rule)] is rule]
        self._controls.settings = combined
        scheduler.rebuild()
        return {"settings": combined}

    def hold(self, job: str) -> Reply:
        self._control(waiting_job(self._scheduler, job), held=True)
        return {"job": job}

    def release(self, job: str) -> Reply:
        """Lift a hold; or, if there is none, a pin. In semi-automatic mode this also approves the job."""
        found = waiting_job(self._scheduler, job)
        control = self._controls.jobs.get(job, {})
        control.pop("held" if "held" in control else "pin", None)
        self._control(found, released=True)
        return {"job": job}

    def pin(self, job: str, hosts: str | None = None, gpus: str | None = None, wait: bool = False) -> Reply:
        """With `wait`, the job may queue for a place that is full now."""
        found = waiting_job(self._scheduler, job)
        pin = self.checked_pin(found.request, hosts, gpus, wait)
        self._controls.jobs.get(job, {}).pop("held", None)
        self._control(found, pin=pin)
        return {"job": job, **pin}

    def checked_pin(self, request: Request, hosts: str | None, gpus: str | None, wait: bool) -> Reply:
        pin, pool = _named(*self._targets(hosts, gpus)), self._scheduler.pool
        if gpus and not request.need.gpus:
            raise InputError("the pin is refused: the job asks for no GPU")
        request, within, _ = self._scheduler.pinned_demand(request, pin)
        never = why_never(pool, request, within)
        reason = never or (None if wait else why_not_now(pool, request, within))
        if reason:
            cure = "" if never else " To queue for that place, add --wait."
            raise InputError(f"the pin is refused ({reason.code}): the job {reason.message}{cure}")
        return pin

    def _control(self, job: Job, **changes: Any) -> None:
        self._controls.jobs.setdefault(job.id, {}).update(changes)
        self._scheduler.refile(job)

    def _targets(self, hosts: str | None, gpus: str | None) -> tuple[Hostlist, IdSet | None]:
        pool = self._scheduler.pool
        everyone = Hostlist(dict.fromkeys(node.host for node in pool.nodes.values()))
        if hosts is None and len(everyone) > 1:
            raise InputError(f"name the hosts; the nodes are {everyone}")
        names = everyone if hosts is None else parse_hosts(hosts)
        ranks, ids = pool.require_hosts(names), None if gpus is None else parse_ids(gpus)
        if ids is not None and not ids:
            raise InputError("the list of GPUs is empty")
        for host in dict.fromkeys(names) if ids and ranks else ():
            present = IdSet(gpu for rank in pool.ranks_of(Hostlist([host])) for gpu in pool.state(rank).kind.index_of)
            if ids and ids - present:
                raise InputError(f"{host} has no {named_ids('GPU', ids - present)}; it has {named_ids('GPU', present)}")
        return names, ids


def _named(hosts: Hostlist, gpus: IdSet | None) -> Reply:
    return {"hosts": str(hosts), "gpus": None if gpus is None else str(gpus)}


def _outline(rule: Mapping[str, Any]) -> object:
    """What a node rule applies to and which keys it sets, without their values."""
    gpus = tuple(
        (str(gpu.get("ids")), gpu.get("model"), gpu.get("vendor"), *sorted(gpu)) for gpu in rule.get("gpus", ())
    )
    return (str(rule.get("hosts")), *sorted(rule), *sorted(rule.get("resources", ())), gpus)
