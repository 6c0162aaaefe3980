"""Decide how many copies to try next, until the most that always succeed are known.

The count doubles until a trial does not succeed, and the gap is then bisected. A limit must succeed three times. One
failure rules out its count and all above it for good, whatever succeeded before. So for a GPU that takes five:

    copies   1  1  1  2  4  8  6  5  5  5
    result   +  +  +  +  +  -  -  +  +  +

A trial whose copies hardly overlapped shows nothing either way, so it is repeated before it counts as a failure.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from math import inf

from rverify.local.calibrate import records
from rverify.local.calibrate.records import Finished, Settings, Trial
from rverify.local.calibrate.trials import TrialRunner

_SUCCESSES_NEEDED = 3
_TRIES_TO_OVERLAP = 3
# Copies hang if they take this many times as long as they would have taken in turn, and this many seconds more.
_HANG_FACTOR = 2
_HANG_SECONDS = 10


def find_limit(runner: TrialRunner, settings: Settings, on_trial: Callable[[Trial], None]) -> Finished:
    """Run trials until the GPU's limit is known, and return it. `on_trial` is given each result."""
    successes = Counter[int]()  # by the number of copies
    without_overlap = Counter[int]()
    slowest_alone: float | None = None  # in seconds
    smallest_failure: Trial | None = None
    while True:
        ceiling, bound = _ceiling(runner, settings, smallest_failure)
        if not ceiling:
            return Finished(None, bound)
        best = max((copies for copies in successes if copies <= ceiling), default=1)
        if successes[1] < _SUCCESSES_NEEDED:
            copies = 1
        elif best < ceiling and smallest_failure:
            copies = (best + ceiling + 1) // 2
        elif best < ceiling:
            copies = min(2 * best, ceiling)
        elif successes[best] < _SUCCESSES_NEEDED:
            copies = best
        else:
            return Finished(best, bound)

        if settings.within is None:
            trial = runner.run(copies, _seconds_until_hung(copies, slowest_alone), records.HUNG)
        else:
            trial = runner.run(copies, settings.within, records.TOO_SLOW)
        on_trial(trial)
        if trial.result == records.SUCCEEDED:
            successes[copies] += 1
        elif trial.result == records.NO_OVERLAP:
            without_overlap[copies] += 1
            if without_overlap[copies] == _TRIES_TO_OVERLAP:
                smallest_failure = trial
        else:
            smallest_failure = trial
        if copies == 1:
            slowest_alone = max(slowest_alone or 0, trial.seconds)


def _ceiling(runner: TrialRunner, settings: Settings, smallest_failure: Trial | None) -> tuple[int, str]:
    """Return the most copies that may still be tried, and what sets that bound."""
    ceiling = settings.max_copies
    bound = records.MAX_COPIES
    fitting = max(runner.copies_that_fit_in_memory(), 1)
    if fitting < ceiling:
        ceiling = fitting
        bound = records.HOST_MEMORY
    if smallest_failure and smallest_failure.copies - 1 <= ceiling:
        ceiling = smallest_failure.copies - 1
        bound = smallest_failure.result
    return ceiling, bound


def _seconds_until_hung(copies: int, slowest_alone: float | None) -> float:
    """Return how long copies may run. There is no limit until it is known how long one takes alone."""
    if slowest_alone is None:
        return inf
    return _HANG_FACTOR * copies * slowest_alone + _HANG_SECONDS
