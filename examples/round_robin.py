"""An outside scheduler: it gives each new job the next GPU in turn. rverify still keeps the limits.

    python examples/round_robin.py [STATE_DIR]

With no STATE_DIR it schedules the Flux instance that it runs in. Afterwards: rverify set --scheduling automatic
"""

import itertools
import sys

import rverify

control = rverify.connect(state_dir=sys.argv[1] if len(sys.argv) > 1 else None)
control.set({"queue": {"scheduling": "manual"}})
turns = itertools.cycle(control.status()["gpus"])

for event in control.events(follow=True):
    if event["event"] != "submit":
        continue
    try:
        if control.why(event["job"])["state"] == "pending":
            gpu = next(turns)
            control.pin(event["job"], gpu["host"], gpu["id"], wait=True)
    except rverify.InputError as error:  # the job has gone, or can never run on that GPU
        print(error, file=sys.stderr)
