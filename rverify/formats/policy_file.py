"""Read a policy from YAML or JSON, and validate it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rverify.base.documents import Document, load_document
from rverify.base.files import FilePath
from rverify.base.keys import record
from rverify.base.schema import Schema, keyed_error
from rverify.base.text import quoted, suggestion
from rverify.placement.model.policy import Policy

SCHEMA = Schema.of("policy", record(Policy))


def load_policy(path: FilePath) -> Policy:
    """Read a policy file, or standard input for `-`."""
    return read_policy(load_document(path))


def parse_policy(data: Any, source: str = "the policy") -> Policy:
    """Validate a policy that is already a mapping."""
    return read_policy(Document(data, source))


def read_policy(document: Document) -> Policy:
    if isinstance(document.data, list):
        raise document.error("a policy is a mapping, and this is a list; is it the job list?")
    data = SCHEMA.read(document)
    declared = data.get("job_types")
    for name, path in _job_types_in_rules(data):
        if declared and name not in declared:
            raise keyed_error(document, f"{quoted(name)} is not under job_types{suggestion(name, declared)}", path)
    return Policy.from_dict(data)


def _job_types_in_rules(data: Mapping[str, Any]) -> Iterator[tuple[str, tuple[Any, ...]]]:
    for at, rule in enumerate(data.get("nodes", ())):
        yield from ((name, ("nodes", at, "job_types")) for name in rule.get("job_types", ()))
        for gpu_at, gpu in enumerate(rule.get("gpus", ())):
            yield from ((name, ("nodes", at, "gpus", gpu_at, "job_types")) for name in gpu.get("job_types", ()))
