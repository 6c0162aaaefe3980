"""JSON Schemas for editors. They follow from the records that declare the keys: `make schemas` writes them."""

from __future__ import annotations

import json
from pathlib import Path

from rverify.formats import cluster_file, job_list, policy_file

_SCHEMAS = {"policy": policy_file.SCHEMA, "jobs": job_list.SCHEMA, "cluster": cluster_file.SCHEMA}


def schema_files() -> dict[Path, str]:
    folder = Path(__file__).parent
    return {folder / f"{name}.schema.json": json.dumps(each.root, indent=2) + "\n" for name, each in _SCHEMAS.items()}


def write_schema_files() -> None:
    for path, text in schema_files().items():
        path.write_text(text, encoding="utf-8")
