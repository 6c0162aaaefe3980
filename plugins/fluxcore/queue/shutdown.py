"""Mark the jobs that run when an instance shuts down, so that after a restart they are listed as interrupted.

Flux cancels them just as `flux cancel` would. So `main` comes first among the commands that clean up. It runs in Flux's
Python, as does `mark_jobs_at_shutdown`.
"""

from __future__ import annotations

import contextlib
import shlex
from typing import Any

import flux

from rverify.plugins.fluxcore.load_paths import LOAD_DIR
from rverify.plugins.fluxcore.queue.records import SHUTDOWN_MEMO


def mark_jobs_at_shutdown(handle: Any) -> None:
    """Have the broker of rank 0 run `main` when it shuts down."""
    command = shlex.join(["flux", "python", str(LOAD_DIR / "bootstrap.py"), __name__])
    # The commands run in the reverse of this order. One that fails would keep Flux's own from running.
    commands = [f"{command} || true", "flux queue stop --quiet --all --nocheckpoint || true"]
    handle.rpc("runat.push", {"name": "cleanup", "commands": commands}).get()


def main() -> None:
    """Add the memo to each running job."""
    handle = flux.Flux()
    request = {"max_entries": 0, "attrs": [], "constraint": {"states": ["run"]}}
    for job in handle.rpc("job-list.list", request).get()["jobs"]:
        with contextlib.suppress(FileNotFoundError):  # it has ended meanwhile
            handle.rpc("job-manager.memo", {"id": job["id"], "memo": {SHUTDOWN_MEMO: True}}).get()
