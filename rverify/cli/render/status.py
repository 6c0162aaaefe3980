"""`status` and `why` for a terminal. A small cluster is listed GPU by GPU, and a large one in groups of like nodes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rverify.base.text import named_ids, plural, printable, shortened
from rverify.base.units import format_duration, format_size
from rverify.cli.render.terminal import labelled, table
from rverify.rspec.hostlist import Hostlist
from rverify.rspec.idset import IdSet

MOST_JOBS = 20
_MOST_GPUS = 32
_MOST_GROUPS = 20
_Row = Mapping[str, Any]


def status_text(status: _Row, show_all: bool) -> str:
    queue, nodes, gpus = status["queue"], status["nodes"], status["gpus"]
    used, limit = (sum(gpu[key] for gpu in gpus) for key in ("sessions", "max_sessions"))
    notes = [f"mode {queue['mode']}", f"order {queue['order']}", f"scheduling {queue['scheduling']}"]
    notes += ["live settings apply"] * bool(status["settings"]) + ["PAUSED"] * queue["paused"]
    head = f"{plural(len(nodes), 'node')}, {plural(len(gpus), 'GPU')}, {used:,}/{limit:,} sessions; "
    blocks = [f"{head}{queue['running']:,} running, {queue['pending']:,} pending\n{', '.join(notes)}"]
    detailed = show_all or len(gpus) <= _MOST_GPUS
    open_ = {node["rank"] for node in nodes if node["state"] == "up"}
    blocks.append(_node_table(nodes, gpus, None if show_all else _MOST_GROUPS))
    listed = gpus if detailed else [gpu for gpu in gpus if gpu["state"] != "up" and gpu["rank"] in open_][:_MOST_GROUPS]
    if listed:
        header = ["HOST", "GPU", "MODEL", "SESSIONS", "", "MEMORY", "PRIORITY", "STATE", "JOBS"]
        blocks.append(table(header, map(_gpu_row, listed)))
    running = [job for job in status["jobs"] if job["state"] == "running"]
    waiting = [job for job in status["jobs"] if job["state"] != "running"]
    if running:
        shown = running if show_all else running[:MOST_JOBS]
        rows = [_running_row(job, status["time"]) for job in shown]
        blocks.append(
            table(("RUNNING", "NAME", "TYPE", "TIME", "WHERE"), rows) + _more(len(running) - len(shown), "jobs")
        )
    if waiting:
        rows = [_waiting_row(job, status["time"]) for job in waiting]
        header = ["QUEUE", "NAME", "TYPE", "PRIORITY", "WANTS", "WAITED", "STARTS", "REASON"]
        blocks.append(table(header, rows) + _more(queue["pending"] - len(waiting), "jobs"))
    return "\n\n".join(blocks)


def why_text(job: _Row) -> str:
    title = printable(f"job {job['id']} ({job['name']}) wants {job['wants']}")
    if job["state"] == "running":
        return f"{title}\nIt has run for {format_duration(job['time'] - job['start'])} on {printable(_where(job))}."
    lines = [title, labelled("pending", job["reason"]["code"], job["reason"]["message"]), ""]
    rows = [(f"{row['count']:,}", shortened(row["hosts"], 30), row["code"], row["message"]) for row in job["classes"]]
    lines += [table(("NODES", "HOSTS", "VERDICT", "FOR EXAMPLE"), rows), ""]
    if job["position"] is None:
        return "\n".join([*lines, "It starts when an operator lets it."])
    when = "Its start cannot be estimated: it waits for an operator, or for jobs that have no time limit."
    if job["estimated_start"] is not None:
        when = f"It should start {_starts(job, job['time'])}, if every job uses its whole time limit."
    return "\n".join([*lines, f"It is number {job['position']:,} in the queue. {when}"])


def _node_table(nodes: Sequence[_Row], gpus: Sequence[_Row], most: int | None) -> str:
    sessions, devices = Counter[int](), Counter[int]()
    for gpu in gpus:
        sessions[gpu["rank"]] += gpu["sessions"]
        devices[gpu["rank"]] += 1
    groups: dict[tuple[Any, ...], list[_Row]] = {}
    for node in nodes:
        full = not node["free_cores"] or 0 < node["max_sessions"] <= sessions[node["rank"]]
        state = node["state"] if node["state"] != "up" else "full" if full else "in use" if node["jobs"] else "idle"
        key = (state, node["reason"], node["group"], node["weight"], node["cores"], devices[node["rank"]])
        groups.setdefault(key, []).append(node)

    def row(key: tuple[Any, ...], members: list[_Row]) -> tuple[object, ...]:
        state, reason, group, weight, cores, count = key
        busy = sum(node["cores"] - node["free_cores"] for node in members)
        held, limit = sum(sessions[node["rank"]] for node in members), sum(node["max_sessions"] for node in members)
        hosts = shortened(str(Hostlist(node["host"] for node in members)), 40)
        totals = (f"{busy:,}/{cores * len(members):,}", f"{count * len(members):,}", f"{held:,}/{limit:,}")
        return (hosts, f"{len(members):,}", _with_reason(state, reason), group, weight, *totals, _resources(members))

    rows = [row(*group) for group in list(groups.items())[:most]]
    header = ("HOSTS", "NODES", "STATE", "GROUP", "WEIGHT", "CORES", "GPUS", "SESSIONS", "RESOURCES")
    return table(header, rows) + _more(len(groups) - len(rows), "groups of nodes")


def _resources(nodes: Sequence[_Row]) -> str:
    used, total = Counter[str](), Counter[str]()
    for node in nodes:
        for name, amounts in node["resources"].items():
            used[name] += amounts["used"]
            total[name] += amounts["total"]
    return ", ".join(f"{name} {format_size(used[name])}/{format_size(total[name])}" for name in total)


def _gpu_row(gpu: _Row) -> tuple[object, ...]:
    filled = min(-(-10 * gpu["sessions"] // gpu["max_sessions"]), 10)
    memory = f"{format_size(gpu['memory_used'])}/{format_size(gpu['memory'])}" if gpu["memory"] else None
    return (
        gpu["host"],
        gpu["id"],
        shortened(gpu["model"] or "", 28),
        "whole" if gpu["whole"] else f"{gpu['sessions']}/{gpu['max_sessions']}",
        "#" * filled + "." * (10 - filled),
        memory,
        gpu["priority"],
        _with_reason(gpu["state"], gpu["reason"]),
        shortened(",".join(gpu["jobs"]), 40),
    )


def _running_row(job: _Row, now: float) -> tuple[object, ...]:
    limit = "" if job["end"] is None else f" of {format_duration(job['end'] - job['start'])}"
    return (
        job["id"],
        shortened(job["name"], 24),
        job["type"],
        format_duration(now - job["start"]) + limit,
        _where(job),
    )


def _waiting_row(job: _Row, now: float) -> tuple[object, ...]:
    pin = f" (pinned to {job['pin']['hosts']})" if job["pin"] else ""
    described = (shortened(job["name"], 24), job["type"], job["priority"], shortened(job["wants"], 48))
    return (
        job["id"],
        *described,
        format_duration(now - job["submitted"]),
        _starts(job, now),
        job["reason"]["code"] + pin,
    )


def _starts(job: _Row, now: float) -> str | None:
    return None if job["estimated_start"] is None else f"in {format_duration(max(job['estimated_start'] - now, 0))}"


def _where(job: _Row) -> str:
    if len(job["nodes"]) != 1:
        return shortened(str(Hostlist(node["host"] for node in job["nodes"])), 60)
    (node,) = job["nodes"]
    held = [
        named_ids(noun, ids)
        for noun, ids in (("GPU", IdSet(node["gpus"])), ("core", IdSet.parse(node["cores"])))
        if ids
    ]
    return " ".join([node["host"], ", ".join(held)]) + (" (far apart)" if job["local"] is False else "")


def _with_reason(state: str, reason: str | None) -> str:
    return f"{state}: {shortened(reason, 40)}" if reason else state


def _more(count: int, noun: str) -> str:
    return f"\n... and {count:,} more {noun} (--all lists them)" if count > 0 else ""
