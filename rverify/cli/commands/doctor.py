"""Define `rverify doctor`, which checks this node's hardware and the installation."""

from __future__ import annotations

import os
import shlex
import socket
from collections.abc import Iterator, Sequence
from pathlib import Path

import click

from rverify.base.errors import UnavailableError
from rverify.base.text import printable
from rverify.cli.options.common import PATH, json_option
from rverify.cli.render.terminal import finish_with_report, table
from rverify.local.diagnosis import attribute_gpu_memory, card_records, findings_of_running_jobs, forget_removed
from rverify.local.store.locations import STATE_DIR_VARIABLE, default_state_dir
from rverify.plugins.enclosing import explain_withheld_gpus, usable_resources
from rverify.rspec.idset import IdSet
from rverify.topology import libhwloc
from rverify.topology.drivers.query import query_drivers
from rverify.topology.drivers.report import DriverReport
from rverify.topology.live import live_topology, live_topology_from
from rverify.topology.reader import load_topology
from rverify.verify.diagnosis import CheckResult, check_drivers, check_gpus, check_nics
from rverify.verify.findings import ERROR, WARNING, Fault, Finding, Report
from rverify.verify.health import CardRecord
from rverify.verify.runtime import check_each_mask


@click.command("doctor")
@click.option(
    "--recorded", type=PATH, metavar="XML", help="An earlier `dump` of this node. Cards gone since are named."
)
@click.option(
    "--nic",
    "named_nics",
    multiple=True,
    metavar="NAME",
    help="A NIC that the policy's `nics` names. Repeat it for each.",
)
@click.option("--state-dir", type=PATH, envvar=STATE_DIR_VARIABLE, metavar="DIR", help="The state directory of `run`.")
@click.option(
    "--forget-removed", "forgets", is_flag=True, help="Have the state directory forget the cards that are gone."
)
@click.option("--hardware-only", is_flag=True, help="Skip the checks of Flux and Slurm.")
@json_option
def doctor_command(
    recorded: str | None,
    named_nics: tuple[str, ...],
    state_dir: str | None,
    forgets: bool,
    hardware_only: bool,
    as_json: bool,
) -> None:
    """Check this node's GPUs and NICs, and the installation.

    It changes no card. It asks CUDA, HIP or Level Zero which card each GPU's mask selects. To try the plugins, it
    starts a Flux instance of its own and ends it. Exits 1 on an error.

    \b
    Examples:
      rverify doctor
      rverify doctor --hardware-only --recorded "/etc/rverify/$(hostname -s).xml" --json
    """
    records = []
    if recorded:
        records.append(CardRecord(recorded, load_topology(recorded), f"rverify dump -o {shlex.quote(recorded)}"))
    state_path = Path(state_dir) if state_dir else default_state_dir(os.environ)
    if forgets:
        forget_removed(state_path, live_topology(whole_node=True))
    with_flux = "FLUX_URI" in os.environ or not hardware_only
    checks = list(_check_hardware(records, state_path, named_nics or None, with_flux))
    if not hardware_only:
        from rverify.plugins.fluxcore.client.diagnosis import check_policy
        from rverify.plugins.installation import check_flux, check_slurm

        checks += [check_flux(os.environ), check_slurm(os.environ)]
        if policy_check := check_policy():
            checks.append(policy_check)
    if not as_json:
        rows = [(check.subject, printable(check.summary)) for check in checks]
        print(table(("CHECKED", "FOUND"), rows) + "\n")
    host = socket.gethostname().partition(".")[0]
    faults = (fault for check in checks for fault in check.faults)
    findings = (Finding(fault.code, fault.severity, IdSet(), fault.ids, f"{host}: {fault.detail}") for fault in faults)
    checked = {check.subject: check.summary for check in checks}
    finish_with_report(Report().with_findings(*findings), as_json, checked=checked)


def _check_hardware(
    records: Sequence[CardRecord], state_dir: Path, named_nics: Sequence[str] | None, with_flux: bool
) -> Iterator[CheckResult]:
    """Yield the result of each hardware check. `records`, and the state directory, reveal cards that have gone.

    `with_flux` says whether to ask Flux, too, how its jobs use the GPUs.
    """
    reports = query_drivers()
    node = None
    try:
        node = live_topology_from(reports, whole_node=True)
        yield CheckResult("libhwloc", f"version {libhwloc.api_version()} of its interface")
    except UnavailableError as error:
        yield CheckResult("libhwloc", "does not work", [Fault("libhwloc-failed", ERROR, IdSet(), f"{error}.")])
    yield from check_drivers(node, reports)
    if node is None:
        return
    records = [*records, *card_records(state_dir, reports)]
    yield check_gpus(node, records, attribute_gpu_memory(state_dir, node, reports))
    yield from _check_jobs(state_dir, reports, with_flux)
    usable = usable_resources(node, os.environ)
    yield from check_each_mask(node, reports, os.environ, usable.accessible)
    yield check_nics(node, named_nics)
    if why := explain_withheld_gpus(node, usable, os.environ):
        faults = []
        if not usable.gpus and usable.accessible != IdSet():  # if it can open no GPU, no mask is to blame
            faults.append(Fault("env-mismatch", WARNING, node.gpu_ids, f"{why}\nUnset it to use a GPU."))
        yield CheckResult("Environment", why, faults)


def _check_jobs(state_dir: Path, reports: Sequence[DriverReport], with_flux: bool) -> Iterator[CheckResult]:
    """Yield a result if a job of `run` or of Flux uses the GPUs otherwise than it booked."""
    if all(report.failure for report in reports):
        return
    findings = findings_of_running_jobs(state_dir, reports)
    if with_flux:
        from rverify.plugins.fluxcore.client.use_check import findings_of_flux_jobs

        findings += findings_of_flux_jobs()
    if findings:
        faults = [Fault(finding.code, WARNING, IdSet.parse(finding.gpus), finding.message) for finding in findings]
        yield CheckResult("Jobs", "do not keep to what they booked", faults)
