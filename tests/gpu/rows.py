"""The rows of `make test-gpu`. Each test returns what it found, or raises FailedError or SkippedError."""

import os
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple

import use_rows
from commands import RVERIFY, FailedError, SkippedError, require_time_left, run_for_json
from launchers import (
    beside_a_lease,
    under_confined_run,
    under_flux,
    under_lease,
    under_nested_flux,
    under_run,
    why_busy,
)
from use_rows import HELD_BYTES, holding_memory

from rverify.base.text import named_ids, plural
from rverify.base.units import format_size
from rverify.binding.runtimes import uuid_entry
from rverify.plugins.enclosing import usable_resources
from rverify.rspec.idset import IdSet
from rverify.topology.drivers.query import query_drivers
from rverify.topology.live import live_topology_from
from rverify.topology.model import OK, Topology
from rverify.topology.probe.answer import RUNTIME_NAMES, UNAVAILABLE, UNAVAILABLE_OR_EMPTY, Answer
from rverify.topology.probe.ask import ask_runtime
from rverify.verify.runtime_devices import are_offered, could_be, describe_device

_MAX_CONTEXTS = 8  # for each vendor, in the row that tries every GPU


class Machine(NamedTuple):
    """This machine, as it was before the first row."""

    node: Topology
    reports: tuple

    @classmethod
    def discover(cls):
        reports = query_drivers()
        return cls(live_topology_from(reports, whole_node=True), reports)

    @property
    def failed_drivers(self):
        return [f"the {report.vendor} driver {report.failure}" for report in self.reports if report.failure]

    def describe(self):
        """Return the GPUs and their drivers, without anything that identifies the machine."""
        models = Counter(" ".join(filter(None, (gpu.model or gpu.vendor, gpu.profile))) for gpu in self.node.gpus)
        parts = [f"{count} x {model}" for model, count in models.items()]
        parts += [f"{report.vendor} driver {report.version}" for report in self.reports if report.version]
        return ", ".join(parts)

    def gpus_for_jobs(self, vendor):
        """Return the vendor's GPUs that a job of this process could get, the last first: GPU 0 needs no mask."""
        usable = usable_resources(self.node, os.environ).gpus
        gpus = [gpu for gpu in self.node.gpus if gpu.vendor == vendor and gpu.id in usable]
        gpus = [gpu for gpu in gpus if gpu.state == OK and not gpu.display_only]
        if not gpus:
            raise SkippedError(f"this process may use no healthy {vendor} GPU")
        require_time_left()
        answer = ask_runtime(vendor, os.environ)
        if answer.outcome in (UNAVAILABLE, UNAVAILABLE_OR_EMPTY):
            raise SkippedError(f"{RUNTIME_NAMES[vendor]} {answer.detail}")
        return gpus[::-1]


def all_rows(machine):
    """Return each row's test, by the row's name."""
    rows = {"show": partial(_show, machine), "dump": _dump, "doctor": _doctor}
    for vendor in filter(RUNTIME_NAMES.__contains__, machine.node.vendors):
        runtime = RUNTIME_NAMES[vendor]
        on_gpus = partial(_on_gpus, machine, vendor)
        for name, launcher in (("run", under_run), ("lease", under_lease), ("Flux", under_flux)):
            max_contexts = _MAX_CONTEXTS if launcher is under_run else 1
            rows[f"{name}: context, {runtime}"] = partial(on_gpus, launcher, _context, max_contexts)
            rows[f"{name}: status, {runtime}"] = partial(on_gpus, launcher, use_rows.status, 1)
            rows[f"{name}: check, {runtime}"] = partial(on_gpus, launcher, _check, 1)
        rows[f"confined: context, {runtime}"] = partial(on_gpus, under_confined_run, _confined_context, 1)
        rows[f"confined: check, {runtime}"] = partial(on_gpus, under_confined_run, _check, 1)
        rows[f"Flux: nested check, {runtime}"] = partial(on_gpus, under_nested_flux, _check, 1)
        rows[f"run: stray use, {runtime}"] = partial(on_gpus, beside_a_lease, use_rows.stray_use, 1)
        for name, launcher in (("run", under_run), ("Flux", under_flux)):
            with_memory_enforced = partial(launcher, enforce={"gpu_memory": True})
            with_idle_enforced = partial(launcher, enforce={"idle": use_rows.IDLE_SECONDS})
            rows[f"{name}: over memory, {runtime}"] = partial(on_gpus, with_memory_enforced, use_rows.over_memory, 1)
            rows[f"{name}: idle, {runtime}"] = partial(on_gpus, with_idle_enforced, use_rows.idle, 1)
    return rows


def _show(machine):
    """Require that a driver describes each GPU that `show` lists, and that it lists each of theirs."""
    if machine.failed_drivers:
        raise FailedError("; ".join(machine.failed_drivers))
    shown = run_for_json([RVERIFY, "show", "--json"])["gpus"]
    if undescribed := IdSet(gpu.id for gpu in machine.node.gpus if not gpu.from_driver):
        raise FailedError(f"no driver describes {named_ids('GPU', undescribed)}")
    listed = {device.pci for report in machine.reports for device in report.listed if device.pci}
    if left_out := listed - {gpu["pci"] for gpu in shown}:
        raise FailedError(f"it leaves out {', '.join(sorted(left_out))}")
    states = Counter(gpu["state"] for gpu in shown)
    sizes = dict.fromkeys(format_size(gpu["memory"]) if gpu["memory"] else "unknown" for gpu in shown)
    counts = ", ".join(f"{plural(count, 'GPU')} {state}" for state, count in states.items())
    return f"{counts}; memory {', '.join(sizes)}"


def _dump():
    """Require that `show` makes the same of a dump as of the machine."""
    live = run_for_json([RVERIFY, "show", "--json"])
    with tempfile.TemporaryDirectory(prefix="rverify-test-gpu-") as folder:
        script = '"$0" dump -o "$1" >&2 && "$0" show "$1" --json'
        dumped = run_for_json(["sh", "-c", script, RVERIFY, f"{folder}/node.xml"])
    if differing := [key for key in live if live[key] != dumped.get(key)]:
        raise FailedError(f"the dump differs from the machine in: {', '.join(differing)}")
    return f"it replays {plural(len(live['gpus']), 'GPU')} and {plural(len(live['nics']), 'NIC')}"


def _doctor():
    """Require that `doctor`, which has the runtime confirm each GPU's mask, finds no error."""
    return _without_errors(run_for_json([RVERIFY, "doctor", "--hardware-only", "--json"]))


def _without_errors(report):
    """Fail if a report has an error, and otherwise name its warnings."""
    errors = [finding for finding in report["findings"] if finding["severity"] == "error"]
    if errors:
        # A message starts with the host's name, which has no place in a public report.
        raise FailedError("; ".join(f"{each['code']}: {each['message'].partition(': ')[2]}" for each in errors))
    warnings = dict.fromkeys(finding["code"] for finding in report["findings"])
    return f"no error; warnings: {', '.join(warnings)}" if warnings else "no finding"


def _on_gpus(machine, vendor, launcher, test, max_count):
    """Run a test as a job on each of the vendor's GPUs that is not busy, but on no more than `max_count`."""
    ids_by_found = {}
    tried = 0
    for gpu in machine.gpus_for_jobs(vendor):
        require_time_left()
        if busy := why_busy(gpu):
            continue
        try:
            with launcher(gpu) as launch:
                ids_by_found.setdefault(test(machine, gpu, launch), []).append(gpu.id)
        except FailedError as reason:
            raise FailedError(f"GPU {gpu.id}: {reason}") from None
        tried += 1
        if tried == max_count:
            break
    if not tried:
        raise SkippedError(f"every GPU is busy: {busy}")
    return "; ".join(f"{named_ids('GPU', IdSet(ids))}: {found}" for found, ids in ids_by_found.items())


def _context(machine, gpu, launch):
    """Require that a job can make a context, and that the runtime offers it its own GPU and no other."""
    with holding_memory(gpu, launch) as holder:
        devices = Answer.from_json(holder.printed["answer"]).devices
    if not are_offered([gpu], devices, {}):
        found = ", ".join(describe_device(device, machine.node, gpu.vendor) for device in devices)
        raise FailedError(f"the job ran on {found}")
    return f"a context and {format_size(HELD_BYTES)}, on the right card"


def _confined_context(machine, gpu, launch):
    """Require that a confined job can make a context on its GPU, and is offered no other whatever its masks say."""
    found = _context(machine, gpu, launch)
    gpus = [each for each in machine.node.gpus if each.vendor == gpu.vendor]
    # An Intel card's tiles have one device file.
    own = [each for each in gpus if each.id == gpu.id or (gpu.vendor == "intel" and each.pci == gpu.pci)]
    others = [each for each in gpus if each not in own]
    masks = []
    if others:
        masks = [str(others[0].index), uuid_entry(others[0]) or str(others[-1].index)]
    words = [*launch.prefix, sys.executable, Path(__file__).with_name("reach.py"), gpu.vendor, *masks]
    unmasked, *masked = map(Answer.from_json, run_for_json(words, launch.env))
    if not unmasked.devices:
        raise FailedError(f"with no mask, the runtime offers no device: {unmasked.detail}")
    for answer in (unmasked, *masked):
        for device in answer.devices:
            if not any(could_be(device, each) for each in own):
                raise FailedError(f"the job can reach {describe_device(device, machine.node, gpu.vendor)}")
    if not others:
        return f"{found}; the machine has no other to hide"
    return f"{found}; {plural(len(others), 'other GPU')} out of reach"


def _check(machine, gpu, launch):
    """Require that `check` within a job finds its GPU, and no error."""
    report = run_for_json([*launch.prefix, RVERIFY, "check", "--json"], launch.env)
    found = _without_errors(report)
    held = [entry["gpus"] for entry in report["allocation"]]
    if held != [str(gpu.id)]:
        raise FailedError(f"it says that the job holds {held}")
    return found
