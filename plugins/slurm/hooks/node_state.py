"""Drain and resume a node. A drain is ours if its reason starts with "rverify: ", and no other is ever touched."""

from __future__ import annotations

from rverify.base.text import printable, shortened
from rverify.plugins.slurm.hooks.controller import Controller
from rverify.plugins.slurm.jobs.nodes import REASON_PREFIX, parse_nodes

_MAX_FINDINGS_LENGTH = 700  # in a reason
_OUT_OF_SERVICE = frozenset({"DRAIN", "FAIL", "DOWN"})
_MUST_NOT_RESUME = frozenset({"FAIL", "INVALID_REG", "REBOOT_REQUESTED", "REBOOT_ISSUED"})
# Without slurmdbd, Slurm 25.11 keeps a resumed node's reason and reuses it when it next drains the node itself. So the
# reason is overwritten on resuming, or that drain would look like ours.
RESUMED = "resumed by rverify"


class NodeState:
    """One node's state at the controller, which is read when this is made. Every call can raise `UnavailableError`.

    The reason there is the only record of our drain that survives the reboot which repairs the node.
    """

    def __init__(self, host: str, controller: Controller) -> None:
        self._controller = controller
        self._node = parse_nodes(controller.scontrol("show", "node", host))[host]

    @property
    def is_in_service(self) -> bool:
        """True if the node is neither drained nor down."""
        return not self._node.states & _OUT_OF_SERVICE

    @property
    def our_reason(self) -> str:
        """The reason for which the hooks have drained the node, or "" if they have not."""
        return (self._node.reason or "") if self._node.is_drained_by_us else ""

    def drain(self, findings: str, ending: str) -> bool:
        """Drain the node, unless someone else has taken it out of service. Tell if the drain is ours.

        The reason is `findings`, cut short if they are long, and then all of `ending`.
        """
        reason = printable(f"{REASON_PREFIX}{shortened(findings, _MAX_FINDINGS_LENGTH)} {ending}").strip()
        is_ours = self.is_in_service or self._node.is_drained_by_us
        if is_ours and reason != self.our_reason:
            self._update("State=DRAIN", f"Reason={reason}")
        return is_ours

    def resume(self) -> bool:
        """Undo a drain of ours, and tell whether there was one."""
        if not self._node.is_drained_by_us or self._node.states & _MUST_NOT_RESUME:
            return False
        self._update("State=UNDRAIN", f"Reason={RESUMED}")  # unlike RESUME, UNDRAIN leaves a DOWN node down
        return True

    def _update(self, *settings: str) -> None:
        self._controller.scontrol("update", f"NodeName={self._node.host}", *settings)
