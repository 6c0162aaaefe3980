"""Ask sched-rverify which jobs use the GPUs otherwise than they booked, for `rverify doctor`."""

from __future__ import annotations

import contextlib
import socket

from rverify.base.errors import InputError, RverifyError
from rverify.base.records import from_json
from rverify.placement.report.records import Status
from rverify.placement.report.use_findings import UseFinding
from rverify.plugins.fluxcore.client.service import FluxService


def findings_of_flux_jobs() -> list[UseFinding]:
    """Return the findings of the jobs on this node, or of all jobs if the instance has no node of this name.

    There are none if no instance answers.
    """
    name = socket.gethostname()
    with contextlib.suppress(RverifyError):
        service = FluxService()
        for host in dict.fromkeys([name, name.partition(".")[0], None]):
            with contextlib.suppress(InputError):  # there is no such host
                status = from_json(Status, service.ask("status", {"hosts": host, "max_jobs": 0}))
                findings = (finding for job in status.jobs for finding in job.findings)
                return [finding for finding in findings if host is None or finding.host in (host, None)]
    return []
