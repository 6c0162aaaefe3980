"""Read a policy from YAML or JSON, and validate it against the schema that ships beside this file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from rverify.base.documents import Document, load_document
from rverify.base.files import FilePath
from rverify.base.schema import Schema, keyed_error
from rverify.base.text import quoted, suggestion
from rverify.base.units import parse_duration, parse_size
from rverify.binding.nics import parse_max_hca
from rverify.placement.model.policy import Policy, parse_hosts, parse_id_list

FORMATS = {
    "ids": parse_id_list,
    "hosts": parse_hosts,
    "size": parse_size,
    "duration": parse_duration,
    "max-hca": parse_max_hca,
}


@cache
def schema(name: str) -> Schema:
    return Schema(Path(__file__).parent / "schemas" / f"{name}.schema.json", FORMATS)


def load_policy(path: FilePath) -> Policy:
    """Read a policy file, or standard input for `-`."""
    return read_policy(load_document(path))


def parse_policy(data: Any, source: str = "the policy") -> Policy:
    """Validate a policy that is already a mapping."""
    return read_policy(Document(data, source))


def read_policy(document: Document) -> Policy:
    if isinstance(document.data, list):
        raise document.error("a policy is a mapping, and this is a list; is it the job list?")
    data = schema("policy").read(document)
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
