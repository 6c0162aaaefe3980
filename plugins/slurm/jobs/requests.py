"""What a job asked Slurm for, and who asked, from the fields of `scontrol show job`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

_GRES = re.compile(r"(?:gres[:/])?(gpu|shard|mps)(?::([^:=,]+?))??(?:[:=]([0-9]{1,9}))?")


class Asked(NamedTuple):
    """The amounts are for each node. What a job asked for in all is spread evenly."""

    nodes: int = 1
    cpus: int = 1
    gpus: int = 0
    shares: int = 0
    share_name: str = "shard"
    gpu_type: str | None = None
    partitions: tuple[str, ...] = ()
    hosts: str | None = None  # those that it must have


class Submission(NamedTuple):
    name: str = ""
    uid: int | None = None
    user: str | None = None
    priority: int = 0
    time: int = 0
    reason: str = "None"  # Slurm's own, for a job that waits
    asked: Asked = Asked()


def read_submission(name: str, fields: Mapping[str, str], time: int) -> Submission:
    user = re.fullmatch(r"(.*)\(([0-9]{1,10})\)", fields.get("UserId", ""))
    uid, user_name = (int(user[2]), user[1]) if user else (None, None)
    return Submission(
        name, uid, user_name, _number(fields, "Priority"), time, fields.get("Reason", "None"), _asked(fields)
    )


def _asked(fields: Mapping[str, str]) -> Asked:
    nodes, hosts = max(_number(fields, "NumNodes"), 1), fields.get("ReqNodeList", "(null)")
    asked = Asked(
        nodes,
        max(-(-_number(fields, "NumCPUs") // nodes), 1),
        partitions=tuple(fields.get("Partition", "").split(",")),
        hosts=None if hosts == "(null)" else hosts,
    )
    times = {
        "TresPerJob": 1,
        "TresPerTask": max(_number(fields, "NumTasks"), 1),
        "TresPerSocket": nodes,
        "TresPerNode": nodes,
    }
    for key, factor in times.items():
        for found in filter(None, map(_GRES.fullmatch, fields.get(key, "").split(","))):
            amount = -(-int(found[3] or 1) * factor // nodes)
            if found[1] == "gpu":
                asked = asked._replace(gpus=amount, gpu_type=found[2])
            else:
                asked = asked._replace(shares=amount, share_name=found[1], gpu_type=found[2])
    return asked


def _number(fields: Mapping[str, str], name: str) -> int:
    """Of a range, such as NumNodes=2-4, the least."""
    found = re.match("[0-9]{1,10}", fields.get(name, ""))
    return int(found[0]) if found else 0
