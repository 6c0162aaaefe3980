"""Parse what `scontrol show job -d` prints, from Slurm 22.05 to 26.05.

A job's record is a run of KEY=VALUE words. With -d it also has a line of details for each group of nodes on which the
job holds the same CPUs and GRES:

    JobId=12 JobName=train
       UserId=user1(1000) ... JobState=RUNNING ... NodeList=gpu[1-2] ... CoreSpec=*
       JOB_GRES=gpu:4
         Nodes=gpu[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:t4:2(IDX:0-1)
"""

from __future__ import annotations

import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from rverify.base.errors import InputError
from rverify.base.limits import MAX_DEVICE_ID, MAX_GPUS
from rverify.base.text import quoted
from rverify.plugins.slurm.conf.hostnames import MAX_NAMES, expand
from rverify.plugins.slurm.jobs.requests import Submission, read_submission
from rverify.rspec.idset import IdSet

_RECORD_START = re.compile(r"^[ \t]*(?=JobId=[0-9]+ )", re.MULTILINE)
_FIELD = re.compile(r"(?<!\S)([A-Za-z]+)=(\S*)")
_DETAILS_START = re.compile(r"CoreSpec=\S+\s+JOB_GRES=\S*|ThreadSpec=\S+\s+JOB_GRES=\S*")
_DETAIL_LINE = re.compile(r"\s+Nodes=(?P<hosts>\S+) CPU_IDs=(?P<cpus>\S*) Mem=\S+ GRES=(?P<gres>\S*)")
_GRES = re.compile(
    r"(?:gres[:/])?(?P<name>[^:,()=]+)"
    r"(?P<type_and_count>(?:[:=][^:,()]+|:\(null\))*)"
    r"(?:\((?P<detail>[^()]*)\))?(?:,|$)"
)
_SHARD_USE = re.compile(r"(?P<held>[0-9]{1,9})/(?P<limit>[0-9]{1,9})|-")
# Some releases print these fields between the job's name and UserId.
_FIELDS_AFTER_NAME = re.compile(r"(?:\s{1,9}(?:SLUID|HetJobIdSet)=\S*){1,2}$")
_INDEX_PREFIX = "IDX:"
_SHARED_GRES = ("shard", "mps")
_UNFINISHED_STATES = ("PENDING", "CONFIGURING", "RUNNING", "SUSPENDED", "STOPPED")
_NO_TIME = ("", "Unknown", "None", "NONE", "N/A")


class Shard(NamedTuple):
    """A job's shards, or MPS shares, on one GPU."""

    gpu_index: int  # Slurm's, which is the GPU's position in gres.conf
    sessions: int  # how many the job holds
    limit: int | None = None  # how many the GPU has, where Slurm prints that


class NodeRecord(NamedTuple):
    """One line of a job's details: the CPUs, GPUs and shards that it holds on each of `hosts`."""

    hosts: tuple[str, ...]
    cpus: IdSet  # logical PU indexes, or cores if the job's record has `counts_cores`
    gpus: IdSet  # by Slurm's index
    shards: tuple[Shard, ...] = ()


class JobRecord(NamedTuple):
    """A job, an array task or one component of a heterogeneous job."""

    id: str
    label: str  # 123, 123_4 or 123+1
    state: str
    start: int  # seconds since 1970, or 0 if unknown
    end: int  # likewise, and 0 if the job has no time limit
    nodes: tuple[NodeRecord, ...]
    counts_cores: bool = False  # as pyslurm does, where scontrol counts threads
    submission: Submission = Submission()
    ended: int = 0  # when it ended, in seconds since 1970, or 0 if it has not

    @property
    def hosts(self) -> list[str]:
        """The nodes on which the job has an allocation, in the order of its details."""
        return [host for node in self.nodes for host in node.hosts]


def parse_job_records(text: str, source: str) -> list[JobRecord]:
    """Return every job in the text. If there is none, or one cannot be read, raise an error that names `source`."""
    chunks = _RECORD_START.split(text)[1:]
    if not chunks:
        cause = "this is not the output of `scontrol show job -d`" if text.strip() else "the file is empty"
        raise InputError(cause, source)
    try:
        return [_parse_job(chunk) for chunk in chunks]
    except InputError as error:
        raise InputError(error.message, source) from None


def read_listing(text: str) -> tuple[list[JobRecord], list[str]]:
    """Return a cluster's jobs, and what is wrong with each running job that cannot be read.

    Unlike `parse_job_records` this goes on after an error, since one odd job must not hide the rest.
    """
    records = []
    problems = []
    for chunk in _RECORD_START.split(text)[1:]:
        try:
            records.append(_parse_job(chunk))
        except InputError as error:
            if "JobState=RUNNING" in chunk:
                job_id = chunk.split()[0].removeprefix("JobId=")
                problems.append(f"job {job_id}: {error.message}")
    return records, problems


def _parse_job(chunk: str) -> JobRecord:
    # The job's name may look like fields, so it is cut out first. The ids come before it, and all else after it.
    head, _, rest = chunk.partition(" JobName=")
    name_end = max(rest.find("UserId="), 0)
    name = _FIELDS_AFTER_NAME.sub("", rest[:name_end].strip())
    body = rest[name_end:]
    ids = {}
    for word in head.split():
        key, _, value = word.partition("=")
        ids[key] = value
    label = _label(ids)
    fields = dict(reversed(_FIELD.findall(body)))  # the first of a name wins, since the user's own text comes last

    def required(key: str) -> str:
        if key not in fields:
            raise InputError(f"job {label} has no {key}; is the output truncated?")
        return str(fields[key])

    nodes = tuple(_parse_details(body))
    node_list = required("NodeList")
    if nodes and sorted(host for node in nodes for host in node.hosts) != sorted(expand(node_list)):
        raise InputError(f"the details of job {label} do not cover its nodes, {node_list}; is the output truncated?")
    end = 0 if required("TimeLimit") == "UNLIMITED" else _seconds(required("EndTime"))
    submission = read_submission(name, fields, _seconds(fields.get("SubmitTime", "")))
    state = required("JobState")
    start = _seconds(required("StartTime"))
    ended = 0 if state in _UNFINISHED_STATES else _seconds(fields.get("EndTime", ""))
    return JobRecord(ids["JobId"], label, state, start, end, nodes, submission=submission, ended=ended)


def _label(ids: dict[str, str]) -> str:
    """Return the id as `squeue` shows it: 123, 123_4 for an array task, or 123+1 for a component."""
    if "ArrayTaskId" in ids:
        return f"{ids.get('ArrayJobId')}_{ids['ArrayTaskId']}"
    if "HetJobOffset" in ids:
        return f"{ids.get('HetJobId')}+{ids['HetJobOffset']}"
    return ids["JobId"]


def _parse_details(body: str) -> Iterator[NodeRecord]:
    """Yield the lines that directly follow JOB_GRES. Text that looks like them further on is the user's own."""
    start = _DETAILS_START.search(body)
    if start is None:
        return
    position = start.end()
    host_count = 0
    while line := _DETAIL_LINE.match(body, position):
        position = line.end()
        hosts = tuple(expand(line["hosts"], MAX_NAMES - host_count))
        host_count += len(hosts)
        cpus = IdSet.coerce(line["cpus"], MAX_DEVICE_ID)
        gpus, shards = parse_gres(line["gres"])
        yield NodeRecord(hosts, cpus, gpus, shards)


def parse_gres(text: str) -> tuple[IdSet, tuple[Shard, ...]]:
    """Return the whole GPUs and the shards in a GRES= value. Other kinds of GRES are passed over.

    The value is a list of entries such as `gpu:t4:2(IDX:0-1)`, `shard:3(IDX:0)` or `shard:3(3/18,0/15)`.
    """
    gpus = IdSet()
    shards: list[Shard] = []
    position = 0
    while position < len(text) and text != "(null)":
        entry = _GRES.match(text, position)
        if not entry:
            raise InputError(f"cannot read GRES={quoted(text)}")
        position = entry.end()
        detail = entry["detail"] or ""
        if entry["name"] == "gpu":
            if not detail.startswith(_INDEX_PREFIX):
                raise InputError(f"GRES={quoted(text)} has no GPU indexes; gres.conf must give each GPU a File")
            gpus |= IdSet.coerce(detail.removeprefix(_INDEX_PREFIX), MAX_GPUS)
        elif entry["name"] in _SHARED_GRES:
            count = re.split("[:=]", entry["type_and_count"])[-1]
            shards += _parse_shards(count, detail, text)
    return gpus, tuple(sorted(shards, key=lambda shard: shard.gpu_index))


def _parse_shards(count: str, detail: str, text: str) -> list[Shard]:
    """Read the part of a shard entry in brackets. `text` is the whole value, for messages."""
    # 22.05 prints only the GPUs' indexes, as in shard:3(IDX:0).
    if detail.startswith(_INDEX_PREFIX) and re.fullmatch("[0-9]{1,9}", count):
        indexes = IdSet.coerce(detail.removeprefix(_INDEX_PREFIX), MAX_GPUS)
        return [Shard(index, max(int(count) // len(indexes), 1)) for index in indexes]
    # 24.11 prints HELD/LIMIT for every GPU in turn, or a dash, as in shard:3(3/18,-,0/15).
    shards = []
    for index, word in enumerate(detail.split(",")):
        use = _SHARD_USE.fullmatch(word)
        if not use:
            raise InputError(f"cannot read the shards in GRES={quoted(text)}")
        held = int(use["held"] or 0)
        if held:
            shards.append(Shard(index, held, int(use["limit"])))
    return shards


def _seconds(text: str) -> int:
    """Read a time as seconds since 1970. One that Slurm does not know yet is 0."""
    if text in _NO_TIME:
        return 0
    if re.fullmatch("[0-9]{1,12}", text):
        return int(text)
    try:
        return int(time.mktime(time.strptime(text, "%Y-%m-%dT%H:%M:%S")))
    except (ValueError, OverflowError):
        cure = "save the output again without SLURM_TIME_FORMAT"
        raise InputError(f"expected a time such as 2026-03-01T08:00:00, not {quoted(text)}; {cure}") from None


def stands_for_array_task(label: str, job_id: str) -> bool:
    """Return whether the record of an array's pending tasks, such as 123_4-9:2%3, includes a task or is that array."""
    array, _, pending = label.partition("_")
    wanted_array, _, task = job_id.partition("_")
    if array != wanted_array or not pending or pending.isdecimal():
        return False
    if not task or task.strip("[]") == pending:
        return True
    if not task.isdecimal():
        return False
    ranges = pending.partition("%")[0]  # after % comes the number of tasks that may run at once
    if ranges.endswith("..."):  # Slurm cuts a long list short, so the task may be in the rest
        return True
    for first, last, step in re.findall(r"(\d+)(?:-(\d+))?(?::(\d+))?", ranges):
        if int(task) in range(int(first), int(last or first) + 1, int(step or 1)):
            return True
    return False
