"""Read the values in sacct's cells: lists of TRES, counts, times and durations.

A spreadsheet or a data frame that the output has passed through may have written 1 as `1.0` or `1E+00`.
"""

from __future__ import annotations

import re
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.base.units import number_text, parse_duration, parse_size
from rverify.formats.dates import WrittenDate, parse_submit

NO_VALUE = (
    "",
    "na",
    "nan",
    "n/a",
    "#n/a",
    "null",
)  # in lower case; R, pandas and databases fill empty cells with these
_NO_TIME = (*NO_VALUE, "unknown", "none", "invalid")
_AMOUNT = re.compile(r"(?P<number>\+?[0-9]{1,18}(\.[0-9]*)?(E[-+]?[0-9]{1,2})?) ?(?P<unit>[KMGTP](I?B)?)?", re.I)
_WITH_EXPONENT = re.compile(r"[0-9](?:[.,](?P<decimals>[0-9]+))?E\+?(?P<exponent>[0-9]{1,2})", re.IGNORECASE)
_WITH_THOUSANDS = re.compile(r"[0-9]{1,3}(?:[,' \xa0\u202f][0-9]{3})+")
_MAX_GPU_MEMORY = 1 << 60  # from here on, it is NVML's "not available"


class Tres(NamedTuple):
    """A job's trackable resources, summed over its nodes. `cpus` are Slurm's, which are threads on most clusters."""

    nodes: int = 0
    cpus: int = 0
    memory: int = 0  # bytes
    gpus: int = 0
    shards: int = 0
    mps: int = 0
    types: tuple[str, ...] = ()  # of its GPUs or shares; empty unless the accounting tracks the type of every one
    by_type: tuple[tuple[str, int], ...] = ()  # each type that the accounting tracks, with its count


class GpuPeaks(NamedTuple):
    """`gres/gpuutil` and `gres/gpumem` of a step. None is a figure that Slurm did not record."""

    utilization: float | None = None  # percent of one GPU, so 400 is four busy GPUs
    memory: float | None = None  # bytes


NO_PEAKS = GpuPeaks()


@lru_cache(maxsize=4096)
def parse_tres(text: str) -> Tres:
    """Read a TRES list such as `cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=32G,node=1`. Other resources are ignored."""
    if text.lower() in NO_VALUE:
        return Tres()
    amounts: dict[str, int] = {}
    for entry in filter(None, text.split(",")):
        name, equals, value = entry.strip().rpartition("=")
        if not equals:
            raise InputError(f"expected resources such as cpu=8,gres/gpu=2, not {quoted(text)}")
        if re.fullmatch(r"node|cpu|mem|gres/(gpu|shard|mps)(:.*)?", name):
            amounts[name] = parse_count(value, default_unit="M" if name == "mem" else "")

    def count_by_type(gres: str) -> dict[str, int]:
        return {name.partition(":")[2]: count for name, count in amounts.items() if name.startswith(f"gres/{gres}:")}

    def total(gres: str) -> int:
        return amounts.get(f"gres/{gres}") or sum(count_by_type(gres).values())

    # The types are those of the job's shares if it has any, and otherwise those of its GPUs.
    typed_gres = next((gres for gres in ("shard", "mps") if total(gres)), "gpu")
    by_type = count_by_type(typed_gres)
    all_have_a_type = sum(by_type.values()) >= total(typed_gres)
    return Tres(
        nodes=amounts.get("node", 0),
        cpus=amounts.get("cpu", 0),
        memory=amounts.get("mem", 0),
        gpus=total("gpu"),
        shards=total("shard"),
        mps=total("mps"),
        types=tuple(by_type) if all_have_a_type else (),
        by_type=tuple(by_type.items()),
    )


def parse_gpu_peaks(text: str) -> GpuPeaks:
    """Read the GPU figures of a column such as TRESUsageInTot. One that makes no sense counts as not recorded."""
    if "gres/gpu" not in text:
        return NO_PEAKS
    amounts = dict(re.findall(r"gres/(gpuutil|gpumem)=([^,]*)", text))
    utilization = memory = None
    # Before 23.11.7, --units also scaled the percentage, which left 0.00G of it.
    with suppress(KeyError, InputError, ValueError):
        percent = amounts["gpuutil"].removesuffix("%")
        if _AMOUNT.fullmatch(percent):
            utilization = parse_count(percent) if percent.endswith("K") else float(percent)
    with suppress(KeyError, InputError):
        size = parse_count(amounts["gpumem"])
        memory = size if size < _MAX_GPU_MEMORY else None
    return GpuPeaks(utilization, memory)


@lru_cache(maxsize=4096)
def parse_count(text: str, default_unit: str = "") -> int:
    """Read a count or a size. sacct shortens even counts, writing 1024 as 1K."""
    amount = _AMOUNT.fullmatch(_plain_number(text))
    if amount:
        with suppress(InputError):
            return parse_size(number_text(amount["number"]) + (amount["unit"] or default_unit))
    raise InputError(f"expected a count, not {quoted(text)}")


def without_exponent(text: str, what: str) -> str:
    """Write out an id or a time such as `1.25E+02`. Raise InputError if digits were lost, as in `1.2E+07`."""
    number = _WITH_EXPONENT.fullmatch(text)
    if number is None:
        return text
    if len(number["decimals"] or "") < int(number["exponent"]):
        raise InputError(f"a spreadsheet has rounded the {what} to {quoted(text)}; use sacct's own output")
    return _plain_number(text)


@lru_cache(maxsize=4096)
def parse_time(text: str) -> float | None:
    """Read seconds since the epoch. sacct prints local time, or with SLURM_TIME_FORMAT=%s the seconds themselves."""
    if text.lower() in _NO_TIME:
        return None
    if seconds := re.fullmatch(r"([0-9]{9,12})(\.0*)?", without_exponent(text, "time")):
        return int(seconds[1])
    with suppress(ValueError, OverflowError):
        date = parse_submit(text)
        timestamps = date.timestamps() if isinstance(date, WrittenDate) else set()
        if len(timestamps) == 1:
            return timestamps.pop()
    advice = "unset SLURM_TIME_FORMAT, run sacct again, and keep the file as it is"
    raise InputError(f"expected a time such as 2026-03-01T08:00:00, not {quoted(text)}; {advice}")


@lru_cache(maxsize=4096)
def parse_elapsed(text: str) -> float | None:
    """Read Elapsed or ElapsedRaw as seconds."""
    if text.lower() in _NO_TIME:
        return None
    text = _plain_number(text)
    if re.fullmatch(r"[0-9]+\.[0-9]*[1-9][0-9]*", text):  # Slurm counts whole seconds
        raise InputError(f"{quoted(text)} is a spreadsheet's number of days; use sacct's own output")
    if re.fullmatch("[0-9]{2}:[0-9]{2}", text):  # to Slurm, minutes and seconds
        text = f"0:{text}"
    return parse_duration(text)


def _plain_number(text: str) -> str:
    """Return a number without an exponent or marks between thousands. Other text stays as it is."""
    if text.isdigit():
        return text
    if _WITH_THOUSANDS.fullmatch(text):
        return re.sub("[^0-9]", "", text)
    return number_text(text.replace(",", ".") if _WITH_EXPONENT.fullmatch(text) else text)
