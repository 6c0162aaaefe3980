"""Ask a runtime which devices it offers once the job's masks are overwritten, as a careless program would do.

    python reach.py VENDOR MASK...

It prints a JSON list of the answers: first with no mask at all, and then under each MASK.
"""

import json
import os
import sys

from rverify.binding.runtimes import MASK_VARIABLES, RUNTIMES
from rverify.topology.drivers import mps_daemon
from rverify.topology.probe.ask import ask_runtime


def main(vendor, *masks):
    bare = {name: value for name, value in os.environ.items() if name not in MASK_VARIABLES}
    bare[mps_daemon.PIPE_VARIABLE] = mps_daemon.NO_PIPE_DIRECTORY  # a daemon's server is not confined
    environments = [bare, *({**bare, RUNTIMES[vendor].MASKS[0]: mask} for mask in masks)]
    print(json.dumps([ask_runtime(vendor, env).to_json() for env in environments]))


if __name__ == "__main__":
    main(*sys.argv[1:])
