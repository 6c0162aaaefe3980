"""The checks that `rverify doctor` makes of the Flux instance that it runs in."""

from __future__ import annotations

from rverify.base.errors import RverifyError
from rverify.plugins.fluxcore.broker_info import read_broker_info
from rverify.plugins.fluxcore.client.service import Bridge, FluxService
from rverify.plugins.fluxcore.mapper_state import NOT_OUR_MODULE, MapperState, read_mapper_state
from rverify.rspec.idset import IdSet
from rverify.verify.diagnosis import CheckResult
from rverify.verify.findings import ERROR, WARNING, Fault


def check_policy() -> CheckResult | None:
    """Check that the scheduler's configured policy is in force. Return None if no sched-rverify answers."""
    try:
        status = FluxService().ask("overview", {"hosts": None, "max_jobs": 0})["status"]
    except RverifyError:
        return None
    if status["queue"].get("scheduler"):  # the drain service has answered
        return None
    cause = status.get("policy_error")
    if status.get("policy_unreadable"):
        detail = f"sched-rverify starts no GPU job until it can read its policy: {cause}"
        return CheckResult("Flux policy", "cannot be read", [Fault("policy-unreadable", ERROR, IdSet(), detail)])
    if cause:
        return CheckResult("Flux policy", f"the earlier one stays in force, since this is refused: {cause}")
    return CheckResult("Flux policy", "is in force")


def check_device_mapper() -> CheckResult | None:
    """Check that this node's device cgroups open the GPUs that jobs are placed on. Return None if Flux sets up none."""
    try:
        broker = Bridge().call("enclosing_instances", None)[0]
        state = read_mapper_state(broker["uri"])
        if state is None:
            state = MapperState(read_broker_info(broker["uri"], broker["rank"]).constrained, NOT_OUR_MODULE)
    except RverifyError:
        return None
    if not state.constrained:
        return None
    if state.problem is None:
        return CheckResult("Flux device mapper", "opens each job's whole and shared GPUs")
    detail = f"jobs cannot share GPUs here, and one with whole GPUs may be given other cards' files: {state.problem}."
    advice = "Restart Flux with the plugins loaded, and derive any class that sdexec.mapper names from HwlocMapper."
    fault = Fault("mapper-not-in-force", WARNING, IdSet(), f"{detail}\n{advice}")
    return CheckResult("Flux device mapper", "is not rverify's", [fault])
