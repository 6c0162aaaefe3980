"""Remember which GPUs have failed, which jobs held them, and whether they had failed shortly before.

A card that comes and goes would otherwise cost a job each time that the hooks resume its node. So one that fails again
within a day of a resume keeps the node drained, until an admin resumes it.

A reboot empties the hooks' directory, and is also the usual repair. So the drain's reason ends with what must outlast
it, and `FailedCards.catch_up` reads that back:

    GPU 2 was held by job 12 (user1). A card failed again within 24 hours of a resume, so only an admin resumes
    the node.
"""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Callable

from rverify.base.limits import MAX_DEVICE_ID
from rverify.base.text import named_ids
from rverify.plugins.slurm.hooks.node_files import NodeFiles
from rverify.plugins.slurm.hooks.node_state import NodeState
from rverify.rspec.idset import IdSet

_SOON_HOURS = 24
STAYS_OUT = f"A card failed again within {_SOON_HOURS} hours of a resume, so only an admin resumes the node."
_FILE = "cards"
_HELD_BY = re.compile(r" GPUs? (?P<gpus>[0-9,-]+) (?:was|were) held by (?P<holders>.*?)\.(?= |$)")
_HOLDER = re.compile(r"[0-9_+]+ \([^()]*\)")


class FailedCards:
    """The node's record of failed GPUs, by id. Load, change and save it with the node's files locked.

    Times are in seconds since 1970. An `asked_at` is when a hook began to query the drivers. Hooks overlap, so what
    one of them found may be older than what another has recorded.
    """

    def __init__(self, files: NodeFiles) -> None:
        self._files = files
        self._holders: dict[int, list[str] | None] = {}  # of each GPU that is out; None while they are not known
        self._is_drained = False  # the hooks have drained the node for those
        self._resumed_at: dict[int, float] = {}  # when the node last went back into service after each GPU's failure
        self._sound_at: float | None = None  # when a hook last found no fault
        self._faulty_at = 0.0  # and when one last found any
        with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
            self._load()

    @property
    def are_out(self) -> bool:
        """True if a GPU has failed, and the node has not been seen in service and sound since."""
        return bool(self._holders)

    def note_faults(self, failed: IdSet, find_holders: Callable[[float | None], dict[int, list[str]] | None]) -> None:
        """Record a check that found faults, among them these GPUs.

        `find_holders` is called only for a new failure, with the time when the node was last sound. It returns the
        jobs that have held each GPU since then, or None if it cannot tell.
        """
        self._faulty_at = time.time()
        new = [gpu for gpu in failed if self._holders.get(gpu) is None]
        if new:
            holders = find_holders(self._sound_at)
            for gpu in new:
                self._holders[gpu] = None if holders is None else holders.get(gpu, [])

    def has_fault_since(self, asked_at: float) -> bool:
        """Tell whether a check has found a fault after this time. A time in the future is from a wrong clock."""
        return asked_at < self._faulty_at <= time.time()

    def note_sound(self, asked_at: float) -> None:
        """Record a check that found no fault."""
        self._sound_at = asked_at

    def note_drain(self) -> None:
        """Record that the hooks have drained the node."""
        self._is_drained = True

    def note_resume(self, resumed_at: float) -> None:
        """Record that the node is in service, with the GPUs that were out."""
        if self._is_drained:
            self._resumed_at.update(dict.fromkeys(self._holders, resumed_at))
        self._is_drained = False
        self._holders.clear()

    def catch_up(self, node: NodeState, asked_at: float) -> None:
        """Take in what the controller shows: that an admin has resumed the node, or what a reboot has lost here."""
        if node.is_in_service:
            self.note_resume(asked_at)
        elif found := _HELD_BY.search(node.our_reason):
            self._is_drained = True
            jobs = _HOLDER.findall(found["holders"])
            with contextlib.suppress(ValueError):  # an admin may have edited the reason
                for gpu in IdSet.coerce(found["gpus"], MAX_DEVICE_ID):
                    self._holders.setdefault(gpu, jobs)

    def failed_again(self, failed: IdSet, asked_at: float) -> bool:
        """Tell whether one of these GPUs was put back into service shortly before it was found failed."""
        earliest = asked_at - _SOON_HOURS * 3600
        return any(earliest < self._resumed_at.get(gpu, 0) <= asked_at for gpu in failed)

    def describe(self, limit: int | None = None) -> str:
        """Return a sentence that names the GPUs that are out, and up to `limit` jobs that held them, if any are."""
        if not self._holders:
            return ""
        gpus = IdSet(self._holders)
        verb = "was" if len(gpus) == 1 else "were"
        return f"{named_ids('GPU', gpus)} {verb} held by {self._named_holders(limit)}."

    def save(self) -> None:
        """Write the record to the node's file."""
        record = {
            "holders": self._holders,
            "is_drained": self._is_drained,
            "resumed_at": self._resumed_at,
            "sound_at": self._sound_at,
            "faulty_at": self._faulty_at,
        }
        self._files.save_record(_FILE, record)

    def _load(self) -> None:
        stored = self._files.load_record(_FILE)
        for gpu, jobs in stored["holders"].items():
            self._holders[int(gpu)] = None if jobs is None else list(map(str, jobs))
        self._is_drained = bool(stored["is_drained"])
        self._resumed_at = {int(gpu): float(seconds) for gpu, seconds in stored["resumed_at"].items()}
        self._faulty_at = float(stored["faulty_at"])
        self._sound_at = stored["sound_at"] and float(stored["sound_at"])

    def _named_holders(self, limit: int | None) -> str:
        jobs = list(dict.fromkeys(job for jobs in self._holders.values() for job in jobs or ()))
        if not jobs:
            return "jobs that are not known" if None in self._holders.values() else "no job"
        noun = "job" if len(jobs) == 1 else "jobs"
        named = jobs[:limit]
        rest = f" and {len(jobs) - len(named)} more" if named != jobs else ""
        return f"{noun} {', '.join(named)}{rest}"
