"""Take an admin's resume of the node as word that its GPUs are repaired.

An Xid or an AMD error count is still there after a repair, and would drain the node again at the next check. So the
hooks note the errors for which the node is drained, and clear those when they find it back in service. An error that
they have not seen by then is a new one.
"""

from __future__ import annotations

from collections.abc import Callable

from rverify.base.atomic import discard_file
from rverify.base.errors import UnavailableError
from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.topology.drivers.error_record import ErrorRecord, RecordedError

_FILE = "drained"


class DrainedErrors:
    """The errors in `record` for which the hooks have drained the node."""

    def __init__(self, files: NodeFiles, record: ErrorRecord) -> None:
        self._files = files
        self._record = record

    def clear_if_resumed(self, is_in_service: Callable[[], bool]) -> bool:
        """Clear the noted errors if the node is in service again, and return whether any was cleared."""
        noted = self._noted()
        if not noted:
            return False
        uncleared = self._record.uncleared()
        try:
            if uncleared and not is_in_service():
                return False
        except UnavailableError:
            return False  # the next hook asks again
        repaired = [error for error in uncleared if _name(error) in noted]
        self._record.clear(repaired)
        discard_file(self._files.path(_FILE))
        return bool(repaired)

    def note(self, is_drained_by_us: bool) -> None:
        """Note the present errors of a drained node, unless the admin was never told of any in the drain's reason."""
        errors = [_name(error) for error in self._record.uncleared()]
        if errors and (is_drained_by_us or self._noted()):
            self._files.save_record(_FILE, {"errors": errors})

    def _noted(self) -> list[str]:
        errors = self._files.load_record(_FILE).get("errors")
        return errors if isinstance(errors, list) else []


def _name(error: RecordedError) -> str:
    return f"{error.pci} {error.source} {error.mark}"
