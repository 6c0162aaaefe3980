"""The helper process that uses Flux's bindings on behalf of the `rverify` command. `service.Bridge` starts it.

It reads one request from each line of stdin, and prints one reply for each:

    {"uri": URI or null, "call": "rpc", "arguments": ["sched-rverify.ask", {...}]}
    {"result": ...}   or   {"error": TEXT, "errno": NUMBER or null, "connected": true or false}

`call` names a method of `BridgeMethods`.
"""

from __future__ import annotations

import contextlib
import errno
import json
import sys
from collections.abc import Mapping
from typing import Any

import flux
import flux.job
from flux.job import JobID
from flux.uri import FluxURIResolver, JobURI

from rverify.plugins.fluxcore.drains import protocol
from rverify.plugins.fluxcore.rpc import broker_attribute, current_r, is_enabled, look_up_job

_RPC_TIMEOUT_SECONDS = 60


class BridgeMethods:
    """The calls that the helper offers. They go to the instance at `uri`, or to the enclosing one if that is None."""

    def __init__(self, uri: str | None) -> None:
        self._handle = flux.Flux(str(FluxURIResolver().resolve(uri))) if uri else flux.Flux()

    def rpc(self, topic: str, payload: Any) -> Any:
        """Send a request to rank 0, and return the response."""
        future = self._handle.rpc(topic, payload, nodeid=0)
        future.wait_for(_RPC_TIMEOUT_SECONDS)
        return future.get()

    def scheduler_rpc(self, method: str, payload: Any) -> dict[str, Any]:
        """Send a request to sched-rverify, or else to the drain service. Return the response, and which gave it."""
        while True:
            try:
                return {"response": self.rpc(f"sched-rverify.{method}", payload), "is_scheduler": True}
            except OSError as error:
                if error.errno != errno.ENOSYS or not protocol.is_served(self._handle, payload.get("name")):
                    raise
            with contextlib.suppress(protocol.ReplacedError):
                return {"response": protocol.call(self._handle, method, payload), "is_scheduler": False}

    def enclosing_instances(self, job_id: str | None) -> list[dict[str, Any]]:
        """Describe each instance around the caller, innermost first, by the fields of `job_chain._Level`.

        `job_id` is the caller's job in the innermost instance, or None if the caller is its initial program.
        """
        handle = self._handle
        levels = []
        while True:
            levels.append(_describe_level(handle, job_id))
            job_id = broker_attribute(handle, "jobid")
            parent_uri = broker_attribute(handle, "parent-uri")
            if not (job_id and parent_uri):
                return levels
            handle = flux.Flux(parent_uri)

    def observe(self, uri: str, variables: list[str]) -> list[dict[str, Any]]:
        """Return each broker's topology XML and its values of these environment variables, in rank order."""
        handle = flux.Flux(uri)
        return [
            {
                "xml": handle.rpc("resource.topo-get", nodeid=rank).get_str(),
                "env": handle.rpc("broker.getenv", {"names": variables}, nodeid=rank).get()["env"],
            }
            for rank in range(int(handle.attr_get("size")))
        ]

    def instance_of(self, uri: str, job_id: str) -> dict[str, Any]:
        """Return the R of a job of the instance at `uri`, and the local URI of the child instance that runs in it."""
        handle = flux.Flux(uri)
        remote_uri = flux.job.get_job(handle, JobID(job_id))["annotations"]["user"]["uri"]
        return {"R": current_r(handle, JobID(job_id)), "uri": JobURI(remote_uri).local}

    def history(self, window: list[Any], with_requests: bool) -> Any:
        """Return the `History` of the jobs that ran during a `Window`."""
        # These imports are slow, and no other call needs them.
        from rverify.base.records import to_json
        from rverify.placement.report.history import Window
        from rverify.plugins.fluxcore.client.history import read_history

        return to_json(read_history(self._handle, Window(*window), with_requests))

    def with_endings(self, events: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return the scheduler's events, with the state and the exit status of each job that has ended."""
        from rverify.plugins.fluxcore.client.endings import with_endings  # slow to import, and no other call needs it

        return with_endings(self._handle, events)

    def move(self, arguments: Mapping[str, Any]) -> Any:
        """Replace a running job by a pinned copy, and return the scheduler's reply to the pin.

        The copy is pinned before the job is cancelled, so a refusal leaves the job running.
        """
        handle = self._handle
        old_id = JobID(arguments["job"])
        old_job = flux.job.get_job(handle, old_id)
        if old_job is None or old_job["state"] != "RUN":
            raise ValueError(f"job {old_id.f58plain} is not running; pin a waiting job without --move")
        if old_job["userid"] != int(handle.attr_get("security.owner")):
            raise ValueError("only its own user can resubmit a job; have them submit it again, and pin the new job")

        # 1. Submit the copy at urgency 0, at which Flux holds it back from the scheduler.
        original_jobspec = flux.job.job_kvs_lookup(handle, old_id, keys=["jobspec"], original=True)["jobspec"]
        new_id = JobID(flux.job.submit(handle, json.dumps(original_jobspec), urgency=0))
        # 2. Pin it. The scheduler has not seen it yet, so the command carries its jobspec.
        try:
            jobspec = look_up_job(handle, new_id, ["jobspec"]).get()["jobspec"]
            pin = {**arguments, "job": new_id.f58plain, "jobspec": jobspec}
            reply = self.rpc("sched-rverify.command", {"name": "pin", "arguments": pin})
        except OSError:
            flux.job.cancel(handle, new_id, "the pin was refused")
            raise
        # 3. Cancel the job, and release the copy at the job's urgency.
        flux.job.cancel(handle, old_id, f"moved: it runs again as {new_id.f58plain}")
        self.rpc("job-manager.urgency", {"id": int(new_id), "urgency": old_job["urgency"]})
        return reply


def _describe_level(handle: Any, job_id: str | None) -> dict[str, Any]:
    """Describe one instance's broker on this node, and the job of that instance which contains the caller."""
    level = {
        "uri": handle.attr_get("local-uri"),
        "rank": handle.get_rank(),
        "xml": handle.rpc("resource.topo-get").get_str(),
        "constrained": is_enabled(broker_attribute(handle, "constrained-resources")),
    }
    if not job_id:
        level["r"] = handle.rpc("resource.status", nodeid=0).get()["R"]
        return level
    job = look_up_job(handle, JobID(job_id), ["R", "jobspec"]).get()
    shell_options = job["jobspec"]["attributes"]["system"].get("shell", {}).get("options", {})
    level.update(
        r=job["R"],
        job_id=JobID(job_id).f58plain,
        gpu_affinity=shell_options.get("gpu-affinity"),
        jobspec_resources=job["jobspec"]["resources"],
        is_slot_per_task="per-resource" not in shell_options,
    )
    return level


def main() -> None:
    """Serve requests until stdin closes. The first one opens the connection to Flux."""
    methods = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            if methods is None:
                methods = BridgeMethods(request["uri"])
            method = getattr(methods, request["call"])
            reply = {"result": method(*request["arguments"])}
        except (OSError, ValueError) as error:
            reply = {
                "error": getattr(error, "strerror", None) or str(error),
                "errno": getattr(error, "errno", None),
                "connected": methods is not None,
            }
        print(json.dumps(reply), flush=True)
