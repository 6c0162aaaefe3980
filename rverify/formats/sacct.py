"""Read what `sacct -P` prints, with its columns in any order.

    for job in parse_sacct(text, "jobs.txt"):
        print(job.id, job.user, job.gpus * job.elapsed)

Steps are left out. Each array task and each component of a heterogeneous job is a job.
"""

from __future__ import annotations

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.text import quoted
from rverify.base.units import parse_duration, parse_size

COMMAND = "sacct -aP -S 2026-01-01 -o JobID,User,Submit,Elapsed,Timelimit,AllocTRES,ReqTRES"
_HEADER = re.compile(r'(?:^|[|;,\t ])"?jobid(?:raw)?"? *(?:[|;,\t ]|$)', re.IGNORECASE)
_OWN_COLUMNS = re.compile(r"tres|elapsed|nnodes|alloccpus|ncpus|exitcode", re.IGNORECASE)
_LINES_BEFORE_HEADER = 10
_NEVER = ("", "unknown", "none", "unlimited", "partition_limit", "invalid")
# A user's own text, which may hold the separator or a line break: sacct quotes nothing.
_FREE_TEXT = frozenset({"jobname", "submitline", "comment", "admincomment", "extra", "constraints", "workdir"})
_TIME = re.compile(r"[0-9][-0-9T: ]*|Unknown|None|")
_SHAPES = {
    **dict.fromkeys(("submit", "start", "end"), _TIME),
    **dict.fromkeys(("jobid", "jobidraw"), re.compile(r"[0-9]\S*")),
    **dict.fromkeys(("alloctres", "reqtres"), re.compile(r"(\S+=\S+)?")),
    **dict.fromkeys(("elapsed", "elapsedraw", "nnodes", "ncpus", "uid"), re.compile(r"[-0-9:.K]*")),
}
_MOST_EXTRA_FIELDS = 100


class Tres(NamedTuple):
    """Amounts for a whole job, over all of its nodes. `cpus` are Slurm's, which are threads on most clusters."""

    nodes: int = 0
    cpus: int = 0
    memory: int = 0  # bytes
    gpus: int = 0
    gpu_types: Mapping[str, int] = {}  # those of `gpus` whose type the accounting tracks
    shards: int = 0
    mps: int = 0


class SacctJob(NamedTuple):
    """Times are seconds since the epoch, and None where sacct has none or the column is absent."""

    id: str  # 123, 123_4 or 123+1
    name: str | None
    user: str | None
    state: str | None  # its first word, such as CANCELLED
    submit: float | None
    start: float | None
    elapsed: float
    limit: float | None
    held: Tres  # all 0 for a job that never started
    asked: Tres | None  # None without the column ReqTRES
    hosts: str | None  # a Slurm hostlist
    line: int

    @property
    def has_run(self) -> bool:
        return self.held.nodes > 0


def is_sacct(text: str) -> bool:
    return _header_at(text) is not None or bool(re.match(r"\s*[0-9][0-9_+]*\|.*\|", text))


def parse_sacct(text: str, source: str) -> list[SacctJob]:
    at = _header_at(text)
    if at is None:
        raise InputError(f"the header is missing, so the columns are unknown. Leave out -n: {COMMAND}", source, 1)
    lines = text.split("\n")
    separator = next((each for each in "|\t;," if each in lines[at]), None)
    if separator is None:
        raise InputError(f"sacct cuts values short in this form. Add -P: {COMMAND}", source, at + 1)
    columns = [name.strip().lower() for name in _split(lines[at], separator)]
    _require_columns(columns, source, at + 1)
    jobs = []
    for number, fields in _rows(lines, at, separator, columns, source):
        row = dict(zip(columns, map(str.strip, fields)))
        id_ = row.get("jobid") or row.get("jobidraw", "")
        if "." not in id_ and id_.lower() not in ("jobid", "jobidraw"):  # several outputs may be joined in one file
            try:
                jobs.append(_job(id_, row, number))
            except InputError as error:
                raise InputError(error.message, source, number) from None
    return jobs


def parse_tres(text: str) -> Tres:
    """`cpu=8,gres/gpu:a100=2,gres/gpu=2,mem=32G,node=1`."""
    amounts: dict[str, int] = {}
    for entry in filter(None, text.split(",")):
        name, equals, value = entry.strip().rpartition("=")
        if not equals:
            raise InputError(f"expected resources such as cpu=8,gres/gpu=2, not {quoted(text)}")
        if re.fullmatch(r"node|cpu|mem|gres/(gpu|shard|mps)(:.*)?", name):
            amounts[name] = parse_size(f"{value}M" if name == "mem" and value[-1:].isdigit() else value)

    def typed(name: str) -> dict[str, int]:
        return {key.partition(":")[2]: count for key, count in amounts.items() if key.startswith(f"gres/{name}:")}

    gpus, shards, mps = (amounts.get(f"gres/{name}") or sum(typed(name).values()) for name in ("gpu", "shard", "mps"))
    return Tres(amounts.get("node", 0), amounts.get("cpu", 0), amounts.get("mem", 0), gpus, typed("gpu"), shards, mps)


def _header_at(text: str) -> int | None:
    lines = islice(text.split("\n", _LINES_BEFORE_HEADER), _LINES_BEFORE_HEADER)
    headers = (at for at, line in enumerate(lines) if _HEADER.search(line) and _OWN_COLUMNS.search(line))
    return next((at for at in headers if not re.search(r"sacct |[:#{]", text.split("\n", at + 1)[at])), None)


def _require_columns(columns: Sequence[str], source: str, line: int) -> None:
    has_duration = {"elapsed", "elapsedraw"} & set(columns) or {"start", "end"} <= set(columns)
    needed = {"AllocTRES": {"alloctres", "reqtres"} & set(columns), "Elapsed": has_duration}
    if lacking := [name for name, is_there in needed.items() if not is_there]:
        raise InputError(f"it lacks the column {' and '.join(lacking)}. Make it with: {COMMAND}", source, line)


def _split(line: str, separator: str) -> list[str]:
    """Other separators than sacct's own come from a spreadsheet, which quotes."""
    try:
        return line.split("|") if separator == "|" else next(csv.reader([line], delimiter=separator), [])
    except csv.Error:
        return [line]


def _rows(
    lines: Sequence[str], header: int, separator: str, columns: Sequence[str], source: str
) -> Iterator[tuple[int, Sequence[str]]]:
    can_break = bool(_FREE_TEXT & set(columns))
    fields: list[str] = []
    first = 0
    for number, line in enumerate(lines[header + 1 :], header + 2):
        more = _split(line, separator)
        if fields:
            fields += more[1:]  # what a line break parts is free text, of which the start will do
        elif not line.strip(f"{separator} ") or (len(more) == 1 and (columns[-1] in _FREE_TEXT or line[0] == "#")):
            continue
        else:
            fields, first = more, number
        if len(fields) == len(columns) - 1 and not columns[-1]:
            fields.append("")
        if len(fields) < len(columns) and can_break:
            continue
        fitted = fields if len(fields) == len(columns) else _fitted(fields, columns)
        if fitted is None:
            break
        yield first, fitted
        fields = []
    if fields:
        cause = "is the file truncated?" if len(fields) < len(columns) else f"does a value hold a {separator!r}?"
        raise InputError(f"the row has {len(fields)} fields, and the header has {len(columns)}; {cause}", source, first)


def _fitted(fields: Sequence[str], columns: Sequence[str]) -> list[str] | None:
    """With the extra fields put back into columns of free text, so that each other column has a value of its shape."""
    extra = len(fields) - len(columns)
    if not 0 < extra <= _MOST_EXTRA_FIELDS:
        return None
    readings: dict[int, list[str]] = {0: []}  # by the number of extra fields that they have used
    for at, column in enumerate(columns):
        longer: dict[int, list[str]] = {}
        for used, values in readings.items():
            for total in range(used, extra + 1 if column in _FREE_TEXT else used + 1):
                value = "|".join(fields[at + used : at + total + 1])
                if total not in longer and (column not in _SHAPES or _SHAPES[column].fullmatch(value)):
                    longer[total] = [*values, value]
        readings = longer
    return readings.get(extra)


def _job(id_: str, row: Mapping[str, str], line: int) -> SacctJob:
    if not id_[:1].isdigit():
        raise InputError(f"expected a job id such as 123 or 123_4, not {quoted(id_)}")
    submit, start, end = (_moment(row.get(name, "")) for name in ("submit", "start", "end"))
    elapsed = _seconds(row.get("elapsedraw") or row.get("elapsed", ""))
    if elapsed is None:
        elapsed = 0 if start is None or end is None else max(end - start, 0)
    minutes = row.get("timelimitraw", "")
    limit = int(minutes) * 60 if re.fullmatch("[0-9]{1,9}", minutes) else _seconds(row.get("timelimit", ""))
    asked = parse_tres(row["reqtres"]) if "reqtres" in row else None
    held = parse_tres(row["alloctres"]) if "alloctres" in row else asked if asked and elapsed else Tres()
    if held != Tres():
        cpus = _count(row, "alloccpus", "ncpus") if "alloctres" not in row or not held.cpus else 0
        held = held._replace(nodes=held.nodes or _count(row, "allocnodes", "nnodes") or 1, cpus=cpus or held.cpus)
    user, state = row.get("user") or row.get("uid") or None, row.get("state", "").partition(" ")[0] or None
    hosts = row.get("nodelist") if held.nodes else None
    return SacctJob(id_, row.get("jobname"), user, state, submit, start, elapsed, limit, held, asked, hosts, line)


def _count(row: Mapping[str, str], *columns: str) -> int:
    return next((parse_size(row[column]) for column in columns if row.get(column)), 0)


def _moment(text: str) -> float | None:
    """sacct prints local time, or with SLURM_TIME_FORMAT=%s the seconds themselves."""
    if text.lower() in _NEVER:
        return None
    try:
        return int(text) if re.fullmatch("[0-9]{1,12}", text) else datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        cure = "unset SLURM_TIME_FORMAT, and run sacct again"
        raise InputError(f"expected a time such as 2026-03-01T08:00:00, not {quoted(text)}; {cure}") from None


def _seconds(text: str) -> float | None:
    if text.lower() in _NEVER:
        return None
    return parse_duration(f"0:{text}" if re.fullmatch("[0-9]{2}:[0-9]{2}", text) else text)
