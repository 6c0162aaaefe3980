"""Submit the jobspec on standard input as a made-up user: flux python submit_as.py UID URGENCY.

The owner of an instance may do so with the signature type `none`, as flux-core's own tests do.
"""

import os
import sys
from base64 import b64encode

import flux.job

uid, urgency = sys.argv[1:]
header = "".join(f"{word}\0" for word in ("version", "i1", "userid", f"i{uid}", "mechanism", "snone"))
signed = ".".join([*(b64encode(part.encode()).decode() for part in (header, sys.stdin.read())), "none"])
os.environ["FLUX_HANDLE_USERID"] = uid
print(flux.job.JobID(flux.job.submit(flux.Flux(), signed, urgency=int(urgency), pre_signed=True)).f58plain)
