"""Read what a job asked Slurm for, and who asked, from the fields of `scontrol show job`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from rverify.plugins.slurm.conf.counts import parse_count

# One entry of a field such as TresPerNode: gres:gpu:2, gres/gpu:t4=2 or shard.
_GRES = re.compile(
    r"(?:gres[:/])?(?P<name>gpu|shard|mps)(?::(?P<type>[^:=,]+?))??(?:[:=](?P<count>[0-9]{1,9}(?i:ki?b?)?))?"
)
_USER = re.compile(r"(?P<name>.*)\((?P<uid>[0-9]{1,10})\)")


class GresNeed(NamedTuple):
    """The least that a job must have of GPUs, shards or MPS shares, however Slurm spreads it over nodes."""

    name: str  # gpu, shard or mps
    type: str | None
    each: int  # on each of its nodes
    total: int = 0  # in all


class JobRequest(NamedTuple):
    """The resources that a job asked for on each node. An amount for the whole job is spread evenly."""

    nodes: int = 1
    cpus: int = 1
    gpus: int = 0
    shares: int = 0  # shards or MPS shares
    share_name: str = "shard"  # or mps
    gpu_type: str | None = None
    partitions: tuple[str, ...] = ()
    hosts: str | None = None  # ReqNodeList: the nodes that it must have
    excluded_hosts: str | None = None
    needs: tuple[GresNeed, ...] = ()

    @property
    def min_gpus(self) -> int:
        """The number of GPUs that a node must have for this job. Shares need one."""
        return max(self.gpus, 1) if self.shares else self.gpus

    def cores(self, cpus_per_core: int) -> int:
        """Return the number of whole cores that hold the job's CPUs."""
        return _divide_rounding_up(self.cpus, cpus_per_core)


class Submission(NamedTuple):
    """A job as it was submitted, with its priority and the reason why it is pending."""

    name: str = ""
    uid: int | None = None
    user: str | None = None
    priority: int = 0
    time: int = 0  # seconds since 1970
    reason: str = "None"  # Slurm's own, for a job that waits
    request: JobRequest = JobRequest()


def read_submission(name: str, fields: Mapping[str, str], time: int) -> Submission:
    """Build a job's submission from its KEY=VALUE fields. A field that is absent or unreadable takes its default."""
    user = _USER.fullmatch(fields.get("UserId", ""))
    return Submission(
        name=name,
        uid=int(user["uid"]) if user else None,
        user=user["name"] if user else None,
        priority=_number(fields, "Priority"),
        time=time,
        reason=fields.get("Reason", "None"),
        request=_read_request(fields),
    )


def _read_request(fields: Mapping[str, str]) -> JobRequest:
    nodes = max(_number(fields, "NumNodes"), 1)
    hosts = fields.get("ReqNodeList", "(null)")
    excluded_hosts = fields.get("ExcNodeList", "(null)")
    request = JobRequest(
        nodes=nodes,
        cpus=max(_divide_rounding_up(_number(fields, "NumCPUs"), nodes), 1),
        partitions=tuple(fields.get("Partition", "").split(",")),
        hosts=None if hosts == "(null)" else hosts,
        excluded_hosts=None if excluded_hosts == "(null)" else excluded_hosts,
    )
    # How many times the whole job gets the amount in each field. A later field overrides an earlier one.
    multipliers = {
        "TresPerJob": 1,
        "TresPerTask": max(_number(fields, "NumTasks"), 1),
        "TresPerSocket": nodes,
        "TresPerNode": nodes,
    }
    needs: dict[tuple[str, str, str | None], GresNeed] = {}  # of several entries for one GRES, Slurm takes the last
    for key, multiplier in multipliers.items():
        for entry in fields.get(key, "").split(","):
            gres = _GRES.fullmatch(entry)
            if gres is None:
                continue
            count = parse_count(gres["count"] or "1")
            if not count:
                continue
            each = 1 if key == "TresPerJob" else count
            total = count * multiplier if key in ("TresPerJob", "TresPerTask") else 0
            needs[key, gres["name"], gres["type"]] = GresNeed(gres["name"], gres["type"], each, total)
            per_node = _divide_rounding_up(count * multiplier, nodes)
            if gres["name"] == "gpu":
                request = request._replace(gpus=per_node, gpu_type=gres["type"])
            else:
                request = request._replace(shares=per_node, share_name=gres["name"], gpu_type=gres["type"])
    return request._replace(needs=tuple(needs.values()))


def _number(fields: Mapping[str, str], name: str) -> int:
    """Return a field's number, the lower end of a range such as NumNodes=2-4, or 0 if there is none."""
    found = re.match("[0-9]{1,10}", fields.get(name, ""))
    return int(found[0]) if found else 0


def _divide_rounding_up(amount: int, divisor: int) -> int:
    return (amount + divisor - 1) // divisor
