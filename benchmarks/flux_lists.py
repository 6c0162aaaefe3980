"""Time a list of commands through `rverify run --uri`, against `flux bulksubmit` in the same instance."""

from __future__ import annotations

from benchmarks.measure import NODE, RVERIFY, at_most, in_turns, print_goals
from rverify import FluxInstance

_LINES = 150
_ROUNDS = 3
_GOAL = 1.25
_BULKSUBMIT = "flux bulksubmit --quiet --wait -g1 /bin/sh -c {} < list"


def run() -> None:
    """Print the time from a list's submission to the end of its last line. Each line really runs, on one GPU."""
    if missing := FluxInstance.missing():
        print(f"not run: {missing}")
        return
    with FluxInstance(NODE, brokers=2) as flux:
        (flux.folder / "list").write_text("true\n" * _LINES)
        submit = f"{RVERIFY} run --uri $FLUX_URI --each list"
        scripts = {
            "peer": _BULKSUBMIT,
            "In the foreground": submit,
            "Detached, and `wait`": f"{RVERIFY} wait --uri $FLUX_URI $({submit} --detach)",
        }
        work = {
            name: lambda script=script: flux.run("sh", "-c", script, timeout=3600) for name, script in scripts.items()
        }
        seconds = in_turns(work, _ROUNDS)
    peer = seconds.pop("peer")
    against = f"{_LINES} lines, against `flux bulksubmit --wait`"
    print_goals(at_most(f"{name}: {against}", ours, peer, _GOAL) for name, ours in seconds.items())
