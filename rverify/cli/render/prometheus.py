"""`status` as Prometheus metrics. Job names are left out: they would make a new series for every job."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from rverify.base.text import printable

_Sample = tuple[Mapping[str, object], float]
_GPU_GAUGES = {
    "gpu_sessions": ("sessions", "Sessions held on a GPU; its whole limit if one job has all of it."),
    "gpu_max_sessions": ("max_sessions", "A GPU's session limit."),
    "gpu_memory_booked_bytes": ("memory_used", "GPU memory that jobs have asked for."),
    "gpu_memory_bytes": ("memory", "A GPU's memory."),
}


def metrics(status: Mapping[str, Any]) -> str:
    return "\n".join(line for family in _families(status) for line in _lines(*family))


def _families(status: Mapping[str, Any]) -> Iterator[tuple[str, str, Iterable[_Sample]]]:
    gpus = [({"host": gpu["host"], "rank": gpu["rank"], "gpu": gpu["id"]}, gpu) for gpu in status["gpus"]]
    nodes = [({"host": node["host"], "rank": node["rank"]}, node) for node in status["nodes"]]
    for name, (key, text) in _GPU_GAUGES.items():
        yield name, text, [(labels, gpu[key]) for labels, gpu in gpus if gpu[key] is not None]
    yield "gpu_up", "1 if a GPU takes new jobs.", [(labels, gpu["state"] == "up") for labels, gpu in gpus]
    yield "node_up", "1 if a node takes new jobs.", [(labels, node["state"] == "up") for labels, node in nodes]
    yield "node_cores", "A node's cores.", [(labels, node["cores"]) for labels, node in nodes]
    yield (
        "node_free_cores",
        "A node's cores that no job holds.",
        [(labels, node["free_cores"]) for labels, node in nodes],
    )
    counted = [({**labels, "resource": name}, n) for labels, node in nodes for name, n in node["resources"].items()]
    yield (
        "node_resource_used",
        "How much of a counted resource is held.",
        [(labels, n["used"]) for labels, n in counted],
    )
    yield "node_resource_capacity", "How much of it a node has.", [(labels, n["total"]) for labels, n in counted]

    jobs = status["jobs"]
    counts = Counter({("running", ""): 0, ("pending", ""): 0})
    counts.update((job["state"], job["type"] or "") for job in jobs)
    yield (
        "jobs",
        "Jobs by state and type.",
        [({"state": state, "type": type_}, n) for (state, type_), n in counts.items()],
    )
    reasons = Counter(job["reason"]["code"] for job in jobs if job["reason"])
    yield "jobs_waiting", "Waiting jobs by reason.", [({"reason": code}, n) for code, n in reasons.items()]
    yield (
        "jobs_far",
        "Running jobs with a GPU far from their cores.",
        [({}, sum(job["local"] is False for job in jobs))],
    )
    waits = [status["time"] - job["submitted"] for job in jobs if job["reason"]]
    yield "longest_wait_seconds", "How long the oldest waiting job has waited.", [({}, round(max(waits, default=0), 3))]
    yield "queue_paused", "1 if the queue is paused.", [({}, status["queue"]["paused"])]


def _lines(name: str, text: str, samples: Iterable[_Sample]) -> Iterator[str]:
    yield f"# HELP rverify_{name} {text}"
    yield f"# TYPE rverify_{name} gauge"
    for labels, value in samples:
        pairs = ",".join(f'{key}="{_escaped(label)}"' for key, label in labels.items())
        yield f"rverify_{name}{f'{{{pairs}}}' if pairs else ''} {value + 0}"


def _escaped(label: object) -> str:
    return printable(str(label)).replace("\\", "\\\\").replace('"', '\\"')
