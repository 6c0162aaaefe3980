"""Call slurmctld from a hook, within the time that the hook has left."""

from __future__ import annotations

import time

from rverify.plugins.slurm.hooks.settings import HookSettings
from rverify.plugins.slurm.jobs.scontrol import DEFAULT_TIMEOUT, scontrol


class Controller:
    """The cluster's controller. Make this when the hook starts, since the hook's time runs from then.

    The hook's script kills a hook that overruns `install --timeout`, and then lets the job start. So a controller that
    does not answer must not use up that time: no wait takes more than a third of what is left.
    """

    def __init__(self, settings: HookSettings) -> None:
        self._env = {"PATH": settings.path, "SLURM_CONF": settings.conf}
        self._deadline = time.monotonic() + settings.timeout

    @property
    def seconds_to_wait(self) -> float:
        """The longest that the hook may now wait for one thing."""
        seconds_left = max(self._deadline - time.monotonic(), 1)
        return min(round(seconds_left / 3, 1), DEFAULT_TIMEOUT)

    def scontrol(self, *arguments: str) -> str:
        """Run `scontrol` and return its output. Raise `RverifyError` if it fails."""
        return scontrol(arguments, self._env, self.seconds_to_wait)
