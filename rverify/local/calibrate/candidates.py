"""Choose the GPUs that `calibrate` measures, and say why it leaves the others alone."""

from __future__ import annotations

from rverify.base.text import named_ids
from rverify.local.calibrate.records import Skipped
from rverify.local.client.queue_client import QueueClient
from rverify.local.ledger import admin
from rverify.local.ledger.view import LedgerView
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.model.policy import Policy
from rverify.placement.report.records import Status
from rverify.placement.report.status import DriverNotes, JobNote, Reporter
from rverify.rspec.idset import IdSet
from rverify.topology.model import Gpu


class Candidates:
    """The machine's GPUs, as one caller may use them. `named` are those of --gpus."""

    def __init__(self, client: QueueClient, named: IdSet | None) -> None:
        self._client = client
        self._submission = client.submission
        self._named = named

    def why_not(self, gpu: Gpu) -> Skipped | None:
        """Return why a GPU is not to be measured, or None if it is. Drains are left to `why_out_of_service`."""
        node_type = NodeType.of(self._submission.node.node, self._policy_in_force())
        offered = next((offered for offered in node_type.gpus if offered.gpu.id == gpu.id), None)
        is_disabled = node_type.layout.gpu_settings(gpu).enabled is False
        if self._named is not None and gpu.id not in self._named:
            return Skipped(gpu, "--gpus does not name it", is_disabled)
        if is_disabled:
            return Skipped(gpu, "the policy in force disables it", is_disabled)
        if offered is None or not IdSet([gpu.id]).mask & self._submission.template.request.need.gpu_mask:
            return Skipped(gpu, f"it is not this process's to use. {self._submission.withheld or ''}".rstrip(". "))
        if not offered.enabled and self._named is None:
            return Skipped(gpu, "it is display-only, and --gpus does not name it")
        if offered.has_neighbours:
            return Skipped(gpu, "the job around this process holds only a share of it", is_error=True)
        if siblings := self._sharing_memory_with(gpu):
            return Skipped(gpu, f"it shares its memory with {named_ids('GPU', siblings)}", is_error=True)
        return None

    def current_status(self) -> Status | None:
        """Return what `rverify status` would show now, or None if no job has been queued on this machine yet."""
        if not self._has_ledger():
            return None
        view, _ = admin.view_up_to_date(self._client.ledger)
        return _status_of(view)

    def _policy_in_force(self) -> Policy:
        if self._has_ledger():
            return admin.view_live_jobs(self._client.ledger).policy
        rules = self._submission.enclosing_rules
        return rules.policy if rules else Policy()

    def _has_ledger(self) -> bool:
        stored = self._client.ledger.stored_node()
        return stored is not None and stored.is_same_machine(self._submission.node)

    def _sharing_memory_with(self, gpu: Gpu) -> IdSet:
        """Return the other compute instances of a MIG GPU instance. Copies could take the memory of their jobs."""
        if gpu.gpu_instance is None:
            return IdSet()
        gpus = self._submission.node.topology.gpus
        return IdSet(other.id for other in gpus if other.gpu_instance == gpu.gpu_instance and other.id != gpu.id)


def why_out_of_service(gpu: Gpu, status: Status) -> Skipped | None:
    """Return why no job will start on a GPU until someone steps in, or None if one will."""
    for shown in status.gpus:
        if shown.id == gpu.id and shown.state != "up":
            cause = f": {shown.reason}" if shown.reason else ""
            return Skipped(gpu, f"it is drained{cause}".rstrip("."))
    return None


def _status_of(view: LedgerView) -> Status:
    notes = {job_id: JobNote(reason=reason) for job_id, reason in view.extra_reasons().items()}
    others = [view.running[job_id] for job_id in view.other_jobs]
    snapshot = view.snapshot_with([*view.jobs, *others])
    return Reporter(snapshot, view.now, notes=DriverNotes(jobs=notes)).status(estimates=False)
