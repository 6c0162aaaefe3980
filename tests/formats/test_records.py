"""The records that `from_json` reads must have type hints that Python 3.9 can evaluate."""

import importlib
from typing import get_args, get_type_hints

import pytest

READ_FROM_JSON = [
    "local.calibrate.records.Settings",
    "local.calibrate.records.Report",
    "placement.model.controls.Controls",
    "placement.report.history.History",
    "placement.report.overview.Overview",
    "placement.report.overview.StatusMetrics",
    "placement.report.records.Why",
    *(f"placement.schedule.commands.{name}" for name in ("Drain", "Undrain", "Set", "Hold", "Release", "PinJob")),
    "plugins.fluxcore.queue.records.Record",
]


def records_within(hint):
    """Yield the named tuples in a type hint, and in their fields."""
    inner_hints = get_args(hint)
    if hasattr(hint, "_fields"):
        yield hint
        inner_hints = get_type_hints(hint).values()
    for inner in inner_hints:
        yield from records_within(inner)


@pytest.mark.parametrize("path", READ_FROM_JSON)
def test_no_field_is_written_with_a_bar(path):
    module, _, name = path.rpartition(".")
    records = list(records_within(getattr(importlib.import_module(f"rverify.{module}"), name)))
    fields = {(record.__name__, field): hint for record in records for field, hint in record.__annotations__.items()}
    assert fields
    assert [field for field, hint in fields.items() if "|" in getattr(hint, "__forward_arg__", "")] == []
