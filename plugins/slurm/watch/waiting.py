"""Explain why a Slurm job waits: by Slurm's own reason and, if it waits for resources, by what rules out each node."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache

from rverify.base.text import plural
from rverify.placement.allocate.reasons import NodeClass
from rverify.placement.model.request import Reason
from rverify.plugins.slurm.conf.hostnames import expand
from rverify.plugins.slurm.conf.slurm_conf import SlurmConf
from rverify.plugins.slurm.jobs.records import JobRecord
from rverify.plugins.slurm.jobs.requests import JobRequest
from rverify.plugins.slurm.watch.never import NodeLimits
from rverify.plugins.slurm.watch.usage import NodeUsage
from rverify.rspec.hostlist import Hostlist

# Slurm's reasons for a job that waits only for resources or for its turn.
_WAITING_FOR_RESOURCES = ("Resources", "Priority", "None")
# The codes of `_verdict`, from the node that came nearest to fitting. A job's reason is the first that any node has.
_NEAREST_FIRST = (
    "cores-busy",
    "session-limit",
    "gpus-busy",
    "drained",
    "too-few-cores",
    "too-few-shards",
    "too-few-gpus",
    "elsewhere",
)
# Our code for each of Slurm's other reasons, by a regular expression that matches the start of the reason.
_CODES = {
    r"JobHeld|job_requeued_in_held|.*requeued_held": "held",
    r"Dependency": "dependency",
    r"ReqNodeNotAvail|NodeDown|Nodes_required": "drained",
    r"Reservation": "reserved",
    r"Partition(Down|Inactive)": "paused",
    r"(QOS|Assoc).*(Max|Grp|Limit)|Max.*Per(Account|User)": "user-limit",
}
# Slurm's reasons that no amount of waiting ends, with what they mean. The keys are as in `_CODES`.
_PERMANENT = {
    r"DependencyNeverSatisfied": "a job that it depends on has ended in another way than it requires",
    r"PartitionTimeLimit": "its time limit is above its partition's",
    r"BadConstraints": "no set of nodes meets its constraints",
    r"(QOS|Assoc)(Max|Min).*Per(Job|Node)|QOSMin": "by itself, it is outside a limit of its QOS or association",
}
_MAX_GPUS_LISTED = 8


def is_held(job: JobRecord) -> bool:
    """Tell whether a pending job is held, which Slurm shows as the priority 0."""
    return job.submission.priority == 0


class Explainer:
    """Explains pending jobs against one snapshot of the nodes. Jobs with the same request share the work."""

    def __init__(self, nodes: Mapping[str, NodeUsage], conf: SlurmConf | None) -> None:
        self._nodes = nodes
        self._limits = NodeLimits({host: usage.node for host, usage in nodes.items()}, conf)
        self._why_never = cache(self._limits.why_never)
        self._classes_by_request: dict[JobRequest, list[NodeClass]] = {}

    def reason(self, job: JobRecord) -> Reason:
        """Return the one reason that best explains why a job is pending. Its message ends with Slurm's own."""
        slurms_reason = job.submission.reason
        quote = f"Slurm's reason is {slurms_reason}."
        request = job.submission.request
        if never := self._why_never(request):
            return Reason(never.code, f"it can never run: {never.message}. {quote}")
        if slurms_reason not in _WAITING_FOR_RESOURCES:
            for pattern, meaning in _PERMANENT.items():
                if re.match(pattern, slurms_reason):
                    return Reason(_code_of(slurms_reason), f"it can never run: {meaning}. {quote}")
            if is_held(job):
                return Reason("held", f"{quote} Release it with: scontrol release {job.id}")
            return Reason(_code_of(slurms_reason), quote)

        class_by_code = {node_class.code: node_class for node_class in self.node_classes(request)}
        fitting = class_by_code["fits"].count if "fits" in class_by_code else 0
        nearest = next((class_by_code[code] for code in _NEAREST_FIRST if code in class_by_code), None)
        if fitting < request.nodes and nearest:
            code = "too-few-nodes" if nearest.code == "elsewhere" else nearest.code
            return Reason(code, f"{nearest.message} {quote}")
        if slurms_reason == "Resources":
            message = f"its GPUs and CPUs are free, so it lacks memory, a licence or the like. {quote}"
            return Reason("resources", message)
        return Reason("queued", f"its GPUs and CPUs are free, and its turn has not come. {quote}")

    def node_classes(self, request: JobRequest) -> list[NodeClass]:
        """Group all nodes by what keeps a request off them. Each group has the message of its first node."""
        if request not in self._classes_by_request:
            self._classes_by_request[request] = self._classify(request)
        return self._classes_by_request[request]

    def _classify(self, request: JobRequest) -> list[NodeClass]:
        required = set(expand(request.hosts)) if request.hosts else set()
        # A job that names fewer hosts than it needs may have any others too.
        takes_any_host = len(required) < request.nodes
        excluded = set(expand(request.excluded_hosts or ""))
        hosts_by_code: dict[str, list[str]] = {}
        first_message: dict[str, str] = {}
        for host, usage in self._nodes.items():
            is_allowed = (takes_any_host or host in required) and host not in excluded
            verdict = _verdict(usage, request, is_allowed, self._limits)
            hosts_by_code.setdefault(verdict.code, []).append(host)
            first_message.setdefault(verdict.code, verdict.message)
        return [
            NodeClass(code=code, count=len(hosts), hosts=str(Hostlist(hosts)), message=first_message[code])
            for code, hosts in hosts_by_code.items()
        ]


def _code_of(slurms_reason: str) -> str:
    return next((code for pattern, code in _CODES.items() if re.match(pattern, slurms_reason)), "slurm-reason")


def _verdict(usage: NodeUsage, request: JobRequest, is_allowed: bool, limits: NodeLimits) -> Reason:
    """Return the first thing that keeps a request off a node, permanent causes before temporary ones, or "fits"."""
    node = usage.node
    host = node.host
    if not is_allowed or not set(request.partitions) & set(node.partitions):
        return Reason("elsewhere", f"{host} is outside the job's partition or list of nodes.")

    # Is the node large enough?
    gpus = [managed for managed in usage.gpus if request.gpu_type in (None, managed.type)]
    if request.shares:
        gpus = [managed for managed in gpus if managed.shares]
    noun = f"{request.gpu_type} GPU" if request.gpu_type else "GPU"
    if len(gpus) < request.min_gpus:
        with_shares = f" with {request.share_name}" if request.shares else ""
        return Reason("too-few-gpus", f"{host} has {plural(len(gpus), noun)}{with_shares}.")
    if request.shares:
        most = limits.capacity(host, request.share_name, request.gpu_type)
        if any(need.name == request.share_name and most < need.each for need in request.needs):
            return Reason("too-few-shards", f"{host} can give one job no more than {request.share_name}:{most}.")
    cores = request.cores(node.cpus_per_core)
    if usage.cores < cores:
        return Reason("too-few-cores", f"{host} has {plural(usage.cores, 'core')}.")

    # Is enough of it free?
    if node.is_unavailable:
        return Reason("drained", f"{host} is {'+'.join(sorted(node.states))}: {node.reason or 'no reason is given'}.")
    shareable = [managed for managed in gpus if managed.gpu.id not in usage.whole_gpus]
    idle = [managed for managed in shareable if not usage.sessions[managed.gpu.id]]
    if len(idle) < request.gpus:
        return Reason("gpus-busy", f"{host} has {len(idle)} of {plural(len(gpus), noun)} free.")
    free_shares = (managed.shares - usage.sessions[managed.gpu.id] for managed in shareable)
    if request.shares and all(free < request.shares for free in free_shares):
        counts = ", ".join(
            f"GPU {managed.gpu.id} {usage.sessions[managed.gpu.id]}/{managed.shares}"
            for managed in shareable[:_MAX_GPUS_LISTED]
        )
        return Reason("session-limit", f"{host} has {counts or 'every GPU held whole'}.")
    if usage.free_cores < cores:
        return Reason("cores-busy", f"{host} has {usage.free_cores} of {plural(usage.cores, 'core')} free.")
    return Reason("fits", f"{host} has the GPUs and CPUs free.")
