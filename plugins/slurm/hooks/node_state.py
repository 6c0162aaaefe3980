"""Draining and resuming a node. A drain is ours if its reason is, and no other is ever touched."""

from __future__ import annotations

from collections.abc import Mapping

from rverify.base.errors import UnavailableError
from rverify.base.text import printable
from rverify.plugins.slurm.jobs.nodes import REASON_PREFIX, SlurmNode, parse_nodes
from rverify.plugins.slurm.jobs.scontrol import scontrol

_LONGEST_REASON = 1000
# Without slurmdbd, 25.11 keeps a resumed node's reason and reuses it for its own next drain, which is not ours.
RESUMED = "resumed by rverify"


class NodeState:
    def __init__(self, host: str, env: Mapping[str, str]) -> None:
        self._host, self._env = host, env

    def drain(self, findings: str) -> None:
        node, reason = self._ask(), printable(REASON_PREFIX + findings)[:_LONGEST_REASON].strip()
        is_open = not node.states & {"DRAIN", "FAIL", "DOWN"}
        if is_open or (node.is_drained_by_us and node.reason != reason):
            self._update("State=DRAIN", f"Reason={reason}")

    def resume(self) -> bool:
        """Whether it was ours to resume. The reason tells, so a drain outlasts the reboot that cures the node."""
        try:
            node = self._ask()
        except UnavailableError:
            return False  # the next health check asks again
        if not node.is_drained_by_us or node.states & {"FAIL", "INVALID_REG", "REBOOT_REQUESTED", "REBOOT_ISSUED"}:
            return False
        self._update("State=UNDRAIN", f"Reason={RESUMED}")  # unlike RESUME, it leaves a node down that is down
        return True

    def _ask(self) -> SlurmNode:
        return parse_nodes(scontrol(["show", "node", self._host], self._env))[self._host]

    def _update(self, *settings: str) -> None:
        scontrol(["update", f"NodeName={self._host}", *settings], self._env)
