"""The events of a job's end carry its state and its exit status."""

import json


def test_each_end_has_the_state_and_the_exit_status(start):
    flux = start("two-cpu")
    for command in ("true", "exit 3"):
        flux.flux(
            "job", "wait-event", "-t", 60, flux.flux("submit", "-o", "cpu-affinity=off", "sh", "-c", command), "clean"
        )
    flux.start("-N1", "--exclusive")
    cancelled = flux.submit("-n1")
    put_off = flux.submit("-n1")
    flux.reason(put_off)
    flux.end(cancelled)
    flux.flux("job", "urgency", put_off, 0)

    events = map(json.loads, flux.rverify("events").stdout.splitlines())
    assert [(event["event"], event["state"], event["exit_status"]) for event in events if "exit_status" in event] == [
        ("finish", "done", 0),
        ("finish", "failed", 3),
        ("cancel", "cancelled", 143),
        ("cancel", None, None),  # it has only left the scheduler's queue
    ]
