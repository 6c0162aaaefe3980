"""Rank the GPUs that `calibrate` has measured, and write them as a policy."""

from __future__ import annotations

import os
import shlex
import time
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from rverify.base.text import printable, shortened
from rverify.local.calibrate import records
from rverify.local.calibrate.records import GpuResult, Settings, Skipped, Tried

# Times that differ by no more than this part, or this many seconds, are taken as equal.
_NOISE_PART = 0.05
_NOISE_SECONDS = 0.02
_MAX_COMMENT_LENGTH = 4000


def priorities_of(results: Iterable[GpuResult]) -> dict[int, int]:
    """Return, by id, the priority of each GPU that has a limit. The slowest get 1, which is above the default.

    GPUs go by the best time of a single copy. The fastest one shares its priority with each GPU whose best time is
    within the noise of the fastest one's median. The rest are then ranked in the same way.
    """
    with_limits = [result for result in results if isinstance(result, Tried) and result.limit]
    remaining = sorted(with_limits, key=lambda result: result.times_alone[0])
    tiers = []
    while remaining:
        usual = median(remaining[0].times_alone)
        slowest_equal = usual + max(usual * _NOISE_PART, _NOISE_SECONDS)
        tier = [result for result in remaining if result.times_alone[0] <= slowest_equal]
        tiers.append(tier)
        remaining = remaining[len(tier) :]
    return {result.gpu.id: len(tiers) - position for position, tier in enumerate(tiers) for result in tier}


def policy_text(results: Sequence[GpuResult], settings: Settings, command: Sequence[str]) -> str:
    """Return the policy file for these results, with the fastest GPU first. At least one must have a limit."""
    priorities = priorities_of(results)
    lines = [
        _comment(f"Measured by rverify calibrate on {os.uname().nodename}, {time.strftime('%Y-%m-%d')}."),
        _comment(f"Command: {shlex.join(command)}"),
    ]
    if settings.within is not None:
        lines.append(_comment(f"Each copy had to end within {settings.within:g}s."))
    lines += ["version: 1", "mode: priority", "nodes:", "  - gpus:"]
    for result in sorted(results, key=lambda result: -priorities.get(result.gpu.id, 0)):
        lines.append("      " + _comment(f"{result.gpu.describe()}: {describe_result(result)}"))
        if rule := _rule_for(result, priorities):
            lines.append(f"      - {{ids: {result.gpu.id}, {rule}}}")
    return "".join(f"{line}\n" for line in lines)


def describe_result(result: GpuResult) -> str:
    """Return what has become of a GPU and why, such as `limit 3; 1.02s alone; with 4 copies, copy 2 exited 1`."""
    if isinstance(result, Skipped):
        return f"not measured, because {result.reason}"
    if result.limit is None:
        return f"it cannot run the command: even alone {result.trials[-1].detail}"
    text = f"limit {result.limit}; {result.times_alone[0]:.2f}s alone; {_describe_bound(result)}"
    return text if result.bound in records.GPU_FAILURES else f"{text}, so the true limit may be higher"


def _describe_bound(result: Tried) -> str:
    if result.bound == records.MAX_COPIES:
        return "--max-copies allows no more"
    if result.bound == records.HOST_MEMORY:
        return "the host's memory allows no more"
    if result.bound == records.NO_OVERLAP:
        return "the command is too short to show that more copies run at once"
    trial = result.bounding_trial
    assert trial is not None
    return f"with {trial.copies} copies, {trial.detail}"


def _rule_for(result: GpuResult, priorities: Mapping[int, int]) -> str | None:
    """Return the settings of a GPU's rule, or None if it gets no rule."""
    if isinstance(result, Skipped):
        return "enabled: false" if result.is_disabled else None
    if result.limit is None:  # with no rule it would have one session, which was seen to fail
        return "enabled: false" if result.bound in records.GPU_FAILURES else None
    rule = f"max_sessions: {result.limit}, priority: {priorities[result.gpu.id]}"
    return f"{rule}, enabled: true" if result.gpu.display_only else rule


def _comment(text: str) -> str:
    """Return a comment of one line, in ASCII so that it can be written in any locale."""
    escaped = printable(shortened(text, _MAX_COMMENT_LENGTH)).encode("ascii", "backslashreplace").decode()
    return f"# {escaped}"
