"""Apply the policy's `enforce.devices` to one process's jobs.

Most runs are not confined, so the package `confine` is imported only where it is used.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from rverify.base.errors import UnavailableError
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger.own_jobs import OwnJob
from rverify.local.ledger.submission import Submission
from rverify.local.store.directory import StateDirectory
from rverify.local.store.policy_file import PolicyFollower
from rverify.local.store.rules import Rules
from rverify.placement.model.policy import Policy
from rverify.topology.drivers.confinement import own_confinement
from rverify.topology.drivers.query import cancel_prefetch

if TYPE_CHECKING:
    from rverify.local.confine.plan import Plan


def plan_for(client: QueueClient, own: OwnJob) -> Plan | None:
    """Return how to confine a job that has just got its GPUs, or None if the policy of that moment does not ask for it.

    Raise UnavailableError if it cannot be confined.
    """
    assert own.node_type is not None
    if not _is_confined(own.node_type.policy, client.submission):
        return None
    from rverify.local.confine.plan import plan_confinement

    health = client.ledger.health
    topology = health.live_topology(own.node_type.topology)
    (grant,) = own.job.grants
    env = client.submission.env
    return plan_confinement(own.id, grant.gpus, topology, env, is_this_machine=health.recognizes(topology))


def require_can_be_confined(client: QueueClient, *, with_trial: bool = True) -> None:
    """Raise UnavailableError if the caller's jobs are to be confined, and cannot be.

    Call it before the first submission, so that such a job neither waits nor preempts another for nothing.
    Without `with_trial`, which costs a fork, the namespaces are tried only if a sysctl is against them.
    """
    submission = client.submission
    if not _is_confined(stored_policy(client.ledger.directory, submission.enclosing_rules), submission):
        return
    from rverify.local.confine.namespaces import why_sysctls_forbid
    from rverify.local.confine.plan import why_files_are_unknown, why_no_namespaces

    health = client.ledger.health
    topology = health.live_topology(submission.node.topology)
    need = submission.template.request.need
    candidates = [gpu for gpu in topology.gpus if need.gpus and need.gpu_mask & (1 << gpu.id)]
    causes = why_files_are_unknown(candidates, is_this_machine=health.recognizes(topology))
    if causes and len(causes) == len(candidates):
        raise UnavailableError(refusal("the job", causes[min(causes)]))
    if (with_trial or why_sysctls_forbid()) and (cause := why_no_namespaces()):
        raise UnavailableError(refusal("the job", cause))


def stored_policy(directory: StateDirectory, for_new_ledger: Rules | None = None) -> Policy:
    """Return a state directory's policy, with any edit of its file. This takes no lock."""
    rules = directory.json_files.read_setup().rules or for_new_ledger
    return PolicyFollower().refresh(rules, directory.layout).policy if rules else Policy()


def refusal(job: str, cause: object) -> str:
    """Return the message for a job, such as `job 3`, that cannot be confined."""
    return f"{job} does not start, because the policy has enforce.devices and it cannot be confined: {cause}"


def reach_gpus_outside_job() -> None:
    """Within a confined job that has no GPUs, let this process see those that the job's `run` sees.

    The runs and leases within such a job take GPUs of their own. Call it before the drivers are queried.
    """
    confinement = own_confinement()
    if confinement is None or confinement.gpus:
        return
    from rverify.local.confine.namespaces import ConfinementError
    from rverify.local.confine.plan import leave_confinement

    cancel_prefetch()  # those queries could open no GPU
    try:
        leave_confinement()
    except ConfinementError as error:
        raise UnavailableError(f"enforce.devices hides all GPUs from job {confinement.job_id}, and {error}") from None


def _is_confined(in_force: Policy, submission: Submission) -> bool:
    """Return whether a job is to be confined. The caller's --policy can ask for that, but cannot prevent it."""
    return in_force.enforce.devices or (submission.policy is not None and submission.policy.whole.enforce.devices)
