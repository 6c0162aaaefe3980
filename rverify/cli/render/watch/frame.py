"""Share the lines of a screen among the tables of the live view.

    node0: 2 GPUs, 5 running, 12 pending                            q quits  10:12:33
    ─ GPUs ─────────────── booked ─────────────────── measured ──────────────────────
    GPU  MODEL             SESSIONS          MEMORY   BUSY         MEMORY  JOBS
      0  A100-SXM4-40GB         4/4  █████  32G/40G    87%  ████░   30.1G  1,2,3,4
      1  A100-SXM4-40GB         1/4  ██░░░   8G/40G     0%  ░░░░░    7.5G  5
    ─ Queue 1-2 of 12 ───────────────────────────────────────────────────────────────
    JOB  NAME   USER   WANTS           WAITED  REASON
    6    train  user1  1 GPU               4m  gpus-busy
    7    eval   user2  1 GPU with 36G      1m  gpu-memory

The head of the queue and the first warnings always show. The GPUs come next, and scroll if they do not all fit. The
other tables take turns at the lines that are left, and the ended jobs get what remains after that.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rich.text import Text

from rverify.base.text import plural, printable
from rverify.cli.render import phrases
from rverify.cli.render.watch import tables
from rverify.cli.render.watch.columns import Column, fit_table
from rverify.placement.report.overview import Overview
from rverify.placement.report.records import STATES_WITH_RESOURCES

_LINES_ABOVE_A_TABLE = 2  # its title and its header
_ROWS_THAT_ALWAYS_SHOW = 2


class Frame(NamedTuple):
    """One picture of the live view."""

    lines: list[Text]
    first_gpu: int  # the position of the first GPU that is shown
    gpus_shown: int


@dataclass
class _Table:
    """A table, and the rows of it that the screen has room for."""

    title: str
    columns: Sequence[Column]
    rows_left_out: int = 0  # by the overview itself
    first: int = 0
    shown: int = 0

    @property
    def rows(self) -> int:
        """Return the number of rows that could be shown."""
        return len(self.columns[0].cells)

    def lines(self, width: int) -> list[Text]:
        """Return the title, the header and the rows that are shown."""
        if not self.shown:
            return []
        fitted = fit_table(self.columns, width)
        title = self.title
        total = self.rows + self.rows_left_out
        if self.shown < total:
            title += f" {self.first + 1}-{self.first + self.shown} of {total:,}"
        rule = _rule(title, fitted.group_offsets, width)
        return [rule, fitted.header, *fitted.rows[self.first : self.first + self.shown]]


class _LineBudget:
    """The lines of the screen that no table has taken yet."""

    def __init__(self, lines: int) -> None:
        self.left = lines

    def add_row(self, table: _Table) -> bool:
        """Show one more row of a table, and return whether there was one and it had room."""
        cost = 1 if table.shown else 1 + _LINES_ABOVE_A_TABLE
        if table.shown == table.rows or cost > self.left:
            return False
        table.shown += 1
        self.left -= cost
        return True

    def fill(self, *in_turn: _Table, max_rows: int | None = None) -> None:
        """Add a row to each table in turn, until none can take more."""
        growing = list(in_turn)
        while growing:
            growing = [table for table in growing if table.shown != max_rows and self.add_row(table)]


def draw_frame(overview: Overview, width: int, height: int, first_gpu: int = 0, error: str | None = None) -> Frame:
    """Return a picture of at most this size. `error` says why the overview is not a fresh one."""
    status = overview.status
    has_several_nodes = overview.nodes > 1
    running_jobs = [job for job in status.jobs if job.state in STATES_WITH_RESOURCES]
    waiting_jobs = [job for job in status.jobs if job.state not in STATES_WITH_RESOURCES]
    lists_every_gpu = 0 < len(status.gpus) == overview.gpus

    gpu_title = "GPUs" if lists_every_gpu else "GPUs to check"
    gpus = _Table(gpu_title, tables.gpu_columns(status.gpus, width, has_several_nodes))
    nodes = _Table("Nodes", tables.node_columns([] if lists_every_gpu else overview.groups), overview.more_groups)
    running_columns = tables.running_columns(running_jobs, status.time, has_several_nodes)
    running = _Table("Running", running_columns, overview.more_running)
    queue = _Table("Queue", tables.waiting_columns(waiting_jobs, status.time), status.queue.pending - len(waiting_jobs))
    lists = _Table("Lists", tables.list_columns(status.lists))
    ended = _Table("Ended", tables.ended_columns(status.finished))
    alerts = _alerts(overview, error, max_lines=max(height // 8, 1))

    budget = _LineBudget(height - 1 - len(alerts))
    budget.fill(nodes, gpus, queue, max_rows=_ROWS_THAT_ALWAYS_SHOW)
    budget.fill(nodes, gpus)
    budget.fill(lists, queue, running)
    budget.fill(ended)
    gpus.first = max(min(first_gpu, gpus.rows - gpus.shown), 0)

    keys = "↑↓ scroll, q quits" if 0 < gpus.shown < gpus.rows else "q quits"
    lines = [_headline(overview, keys, width), *alerts]
    for table in (nodes, gpus, running, queue, lists, ended):
        lines += table.lines(width)
    for line in lines:
        line.rstrip()
        line.truncate(width, overflow="ellipsis")
    return Frame(lines[:height], gpus.first, gpus.shown)


def _headline(overview: Overview, keys: str, width: int) -> Text:
    """Return the totals, and at the right the keys and the time of the reading, as far as there is room for them."""
    queue = overview.status.queue
    subject = printable(overview.groups[0].hosts) if overview.nodes == 1 else plural(overview.nodes, "node")
    line = Text.assemble((subject, "bold"), f": {plural(overview.gpus, 'GPU')}, ")
    line.append(f"{queue.running:,} running, {queue.pending:,} pending")
    if queue.paused:
        line.append("  PAUSED", "bold yellow")
    clock = time.strftime("%H:%M:%S", time.localtime(overview.status.time))
    for corner in (f"{keys}  {clock}", clock):
        gap = width - line.cell_len - len(corner)
        if gap >= 2:
            return line.append(" " * gap + corner, "dim")
    return line


def _alerts(overview: Overview, error: str | None, max_lines: int) -> list[Text]:
    """Return a line for each error and warning. The last line says how many more there are."""
    status = overview.status
    findings = [*phrases.status_findings(status), *(each for gpu in status.gpus for each in phrases.gpu_findings(gpu))]
    findings += phrases.idle_findings(status)
    if error:
        findings.insert(0, phrases.Notice("error", None, f"this view is out of date: {error}"))
    findings.sort(key=lambda finding: finding.severity != "error")

    lines = []
    for finding in findings[:max_lines]:
        style = "bold red" if finding.severity == "error" else "bold yellow"
        lines.append(Text.assemble((finding.severity, style), " ", printable(" ".join(finding.message.split()))))
    if len(findings) > max_lines:
        more = Text(f"(+{len(findings) - max_lines:,} more) ", "bold")
        lines[-1] = more + lines[-1]
    return lines


def _rule(title: str, group_offsets: dict[str, int], width: int) -> Text:
    """Return a line across the screen with a table's title, and the name of each group over its first column."""
    rule = Text.assemble(("─ ", "dim"), (title, "bold"), " ")
    for group, offset in group_offsets.items():
        rule.append("─" * max(offset - rule.cell_len - 1, 1) + " ", "dim")
        rule.append(f"{group} ")
    return rule.append("─" * (width - rule.cell_len), "dim")
