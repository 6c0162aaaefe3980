"""Write the jobspecs (RFC 25) of runs, placeholders and follow-ups. This module needs no Flux."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from rverify.base.records import to_json
from rverify.plugins.fluxcore.queue.launch import task_command
from rverify.plugins.fluxcore.queue.names import FOLLOW_UP_SUFFIX, GIVEN_UP_NAME, PLACEHOLDER_SUFFIX
from rverify.plugins.fluxcore.queue.records import ATTRIBUTE, GIVEN_UP, PLACEHOLDER, Record, Settings

_DO_NOTHING = ["/bin/sh", "-c", ":"]
_MIN_SECONDS_FOR_A_SMALL_JOB = 60
_MAX_SECONDS_FOR_A_SMALL_JOB = 600
# Flux passes input and output through its KVS, by default in batches of half a second. Even a job without input has one
# batch of it, and would hold its GPUs until that is written.
_NO_INPUT = {"batch-timeout": 0.001, "stdin": {"type": "file", "path": "/dev/null"}}
_PROMPT_INPUT = {"batch-timeout": 0.02, "limit": "32M"}  # the highest limit that Flux allows
_PROMPT_OUTPUT = {"batch-timeout": 0.05, "stdout": {"buffer": {"type": "none"}}}

Jobspec = dict[str, Any]


class Template(NamedTuple):
    """All that the runs of a job or list have in common."""

    resources: Sequence[Any]
    system: Mapping[str, Any]  # `attributes.system` of their jobspecs
    settings: Settings

    @classmethod
    def of(cls, jobspec: Jobspec, record: Record) -> Template:
        """Return the template from which a run or a placeholder was submitted. `jobspec` must have its environment."""
        assert record.settings is not None
        system = jobspec["attributes"]["system"]
        if record.role != PLACEHOLDER:
            return cls(jobspec["resources"], system, record.settings)
        system_of_runs = {**record.template["system"], "environment": system["environment"]}
        return cls(record.template["resources"], system_of_runs, record.settings)


def slots(count: int, *, cores: int, gpus: int = 0, memory: int = 0) -> dict[str, Any]:
    """Return that many slots of a jobspec. `memory` is in bytes."""
    children: list[dict[str, Any]] = [{"type": "core", "count": cores}]
    if gpus:
        children.append({"type": "gpu", "count": gpus})
    if memory:
        children.append({"type": "memory", "count": memory, "unit": "B"})
    return {"type": "slot", "count": count, "label": "task", "with": children}


def dependencies(scheme: str, job_ids: Iterable[str | int]) -> list[dict[str, str]]:
    """Return a dependency (RFC 26) on each job. `scheme` is one such as `afterok`."""
    return [{"scheme": scheme, "value": str(job_id)} for job_id in job_ids]


def name_of(settings: Settings, line: int | None) -> str:
    """Return the name of a job, or of a line of a list."""
    return settings.name if line is None else f"{settings.name}:{line}"


def run_jobspec(template: Template, record: Record, *, detached: bool) -> Jobspec:
    """Return the jobspec of a run. Only the first run of a command depends on the jobs of `--after`."""
    settings = template.settings
    options = {**template.system["shell"]["options"], "input": _NO_INPUT}
    options.pop("output", None)  # the template may be that of a run in the foreground
    if not detached and record.line is None:
        options.update(input=_PROMPT_INPUT, output=_PROMPT_OUTPUT)
    options["env-expand"] = {"RVERIFY_JOB_ID": "{{id.f58plain}}"}
    system = {
        **template.system,
        "job": {"name": name_of(settings, record.line)},
        "shell": {"options": options},
        "dependencies": [] if record.run else dependencies("afterok", settings.batch.after),
    }
    command = task_command(record.argv, settings, system["cwd"], merge_output=detached)
    return _jobspec(template.resources, command, system, record._replace(settings=settings))


def placeholder_jobspec(template: Template, record: Record) -> Jobspec:
    """Return the jobspec of a job that does nothing, and whose record holds the template."""
    system_of_runs = {key: value for key, value in template.system.items() if key != "environment"}
    record = record._replace(template={"resources": template.resources, "system": system_of_runs})
    after = dependencies("afterok", template.settings.batch.after) if record.role == PLACEHOLDER else []
    return _small_jobspec(template, record, template.settings.name + PLACEHOLDER_SUFFIX, _DO_NOTHING, after)


def follow_up_jobspec(template: Template, record: Record, after: list[dict[str, str]]) -> Jobspec:
    """Return the jobspec of a follow-up with these dependencies."""
    name = name_of(template.settings, record.line) + FOLLOW_UP_SUFFIX
    return _small_jobspec(template, record, name, [sys.executable, "-m", f"{__package__}.follow_up"], after)


def given_up_jobspec(job_id: str) -> Jobspec:
    """Return the jobspec of a job that only records that an interrupted one has been cancelled."""
    system = {"duration": 1, "job": {"name": GIVEN_UP_NAME}}
    return _jobspec([slots(1, cores=1)], _DO_NOTHING, system, Record(GIVEN_UP, cancels=job_id))


def _small_jobspec(
    template: Template, record: Record, name: str, command: list[str], after: list[dict[str, str]]
) -> Jobspec:
    system = {
        "duration": _duration_of_small_jobs(template),
        "cwd": "/",
        "environment": template.system["environment"],
        "job": {"name": name},
        "shell": {"options": {"cpu-affinity": "off", "input": _NO_INPUT}},
        "dependencies": after,
    }
    return _jobspec([slots(1, cores=1)], command, system, record._replace(settings=template.settings))


def _duration_of_small_jobs(template: Template) -> float:
    """Return a time limit if the runs have one, since the instance may refuse any job that has none."""
    duration_of_runs: float = template.system["duration"]
    if not duration_of_runs:
        return 0
    return min(max(duration_of_runs, _MIN_SECONDS_FOR_A_SMALL_JOB), _MAX_SECONDS_FOR_A_SMALL_JOB)


def _jobspec(resources: Sequence[Any], command: list[str], system: dict[str, Any], record: Record) -> Jobspec:
    return {
        "version": 1,
        "resources": resources,
        "tasks": [{"command": command, "slot": "task", "count": {"per_slot": 1}}],
        "attributes": {"system": system, "user": {ATTRIBUTE: to_json(record)}},
    }
