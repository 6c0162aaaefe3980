"""`status --watch` fits any terminal, and gives the terminal back as it found it."""

import os
import pty
import re
import select
import signal
import subprocess
import termios
from fcntl import ioctl
from struct import pack

import pytest
from support import RVERIFY, rverify_in_process, wait_until, write, xml

from rverify.cli.render.watch.frame import draw_frame
from rverify.placement.model.node import Measured
from rverify.placement.model.request import Reason
from rverify.placement.report import records
from rverify.placement.report.job_rows import LineCounts
from rverify.placement.report.overview import overview_of

G = 1 << 30
NOW = 1_800_000_000
ENTER_SCREEN = b"\x1b[?1049h"
LEAVE_SCREEN = b"\x1b[?1049l"


def gpu(rank, number, **changed):
    fields = {"sessions": 1, "max_sessions": 4, "whole": False, "priority": 0, "memory": 80 * G, "memory_used": 20 * G}
    fields |= {"state": "up", "reason": None, "jobs": [str(number)], "measured": Measured(17 * G, 43), **changed}
    return records.GpuStatus(rank, f"gpu{rank}", number, "NVIDIA A100-SXM4-80GB", **fields)


def job(number, state, name="训练大型语言模型-with-a-very-long-name"):
    is_running = state == "running"
    return records.JobStatus(
        **dict.fromkeys(("type", "affinity", "pin", "end", "estimated_start", "local")),
        id=f"ƒ2xWq{number:04}",
        name=name,
        state=state,
        priority=16,
        user=1000,
        wants="4 cores and 1 session on 1 GPU with 20G",
        request=records.RequestStatus(1, 4, 1, 1, 20 * G, None),
        submitted=NOW - 600,
        start=NOW - 60 if is_running else None,
        nodes=[records.GrantStatus(0, "gpu0", "0-3", [0], [])] if is_running else [],
        reason=None if is_running else Reason("session-limit", "full"),
        command="python train.py --config " + "long/" * 40,
    )


def overview(gpus, running=30, pending=500, **changed):
    ranks = sorted({each.rank for each in gpus})
    nodes = [records.NodeStatus(rank, f"gpu{rank}", "up", None, 0, None, 64, 60, 32, {}, []) for rank in ranks]
    jobs = [job(n, "running") for n in range(running)] + [job(1000 + n, "pending") for n in range(min(pending, 60))]
    queue = records.QueueStatus("load", "priority", "automatic", False, running, pending)
    return overview_of(records.Status(1, NOW, queue, {}, nodes, gpus, jobs)._replace(**changed))


def picture(*args, **options):
    return "\n".join(line.plain for line in draw_frame(*args, **options).lines)


@pytest.mark.parametrize(("width", "height"), [(80, 24), (40, 12), (200, 60), (12, 3)])
@pytest.mark.parametrize(("nodes", "gpus_per_node"), [(1, 1), (1, 16), (3, 8), (50, 8)])
def test_the_view_is_never_larger_than_the_terminal(width, height, nodes, gpus_per_node):
    gpus = [gpu(rank, number, foreign_memory=G) for rank in range(nodes) for number in range(gpus_per_node)]
    lines = draw_frame(overview(gpus), width, height).lines
    assert len(lines) <= height
    assert max(line.cell_len for line in lines) <= width
    if height >= 12:
        assert re.search(r"^ƒ2xWq1000 .* session-limit$", "\n".join(line.plain for line in lines), re.MULTILINE)


def test_sixteen_gpus_and_the_queue_fit_80_by_24():
    text = picture(overview([gpu(0, number) for number in range(16)]), 80, 24)
    rows = re.findall(r"^ +(\d+)  A100.* 1/4 .* 20G/80G +43% .* 17G  \1$", text, re.MULTILINE)
    assert rows == [str(number) for number in range(16)]
    assert "Queue 1-3 of 500" in text


def test_a_running_list_shows_how_many_lines_are_left():
    lines = LineCounts(succeeded=1200, failed=3, remaining=8797)
    sweep = records.FinishedJob("7", "sweep.txt", "running", "--each sweep.txt", 1000, "ada", NOW, lines=lines)
    text = picture(overview([gpu(0, number) for number in range(8)], lists=[sweep]), 80, 24)
    assert re.search(r"^─ Lists ─+\nJOB .* DONE +FAILED +LEFT\n7 +sweep.txt +ada +1,200 +3 +8,797$", text, re.MULTILINE)
    assert "Ended" not in text


def test_gpus_that_do_not_fit_scroll_and_stop_at_the_last():
    three_boxes = overview([gpu(rank, number) for rank in range(3) for number in range(8)])
    assert "GPUs 1-17 of 24" in picture(three_boxes, 80, 24)
    text = picture(three_boxes, 80, 24, first_gpu=99)
    assert "GPUs 8-24 of 24" in text
    assert re.search(r"^gpu2 +7 ", text, re.MULTILINE)


def test_a_whole_gpu_books_all_its_memory_and_an_unmeasured_one_is_not_idle():
    text = picture(overview([gpu(0, 0, whole=True, sessions=4, memory_used=0, measured=None)], 0, 0), 80, 24)
    assert re.search(r"whole +█+ +80G/80G +- +- +0$", text)


def test_users_text_is_shown_as_text():
    name = "[red]\x1b[2J\n"
    gpus = [gpu(0, 0, state="drained", reason=name)]
    text = picture(overview(gpus, jobs=[job(1, "running", name)], warnings=[name]), 200, 24, error=name)
    assert "\x1b" not in text
    assert text.count(r"[red]\x1b[2J") == 4


class Terminal:
    """`status --watch` in a pseudo-terminal."""

    def __init__(self, state_dir):
        self.screen, self.device = pty.openpty()
        self.resize(80, 24)
        self.modes = termios.tcgetattr(self.device)
        self.shown = b""
        env = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self.command = subprocess.Popen(
            [RVERIFY, "status", "--watch", "--interval", "0.1", "--state-dir", state_dir],
            stdin=self.device,
            stdout=self.device,
            env={**env, "TERM": "xterm", "NO_COLOR": "1", "PYTHONIOENCODING": "utf-8"},
        )

    def resize(self, width, height):
        ioctl(self.device, termios.TIOCSWINSZ, pack("HHHH", height, width, 0, 0))

    def expect(self, pattern):
        def has_come():
            while select.select([self.screen], [], [], 0)[0]:
                self.shown += os.read(self.screen, 65536)
            return re.search(pattern, self.shown)

        end = wait_until(has_come).end()
        self.shown = self.shown[end:]


@pytest.fixture
def terminal(tmp_path):
    rverify_in_process("init", "--topology", xml("unequal"), "--state-dir", tmp_path / "state")
    terminal = Terminal(tmp_path / "state")
    terminal.expect(re.escape(ENTER_SCREEN))
    yield terminal
    terminal.command.kill()
    terminal.command.wait()
    os.close(terminal.screen)
    os.close(terminal.device)


def test_the_view_follows_the_queue_and_the_window_and_outlives_an_error(terminal, tmp_path):
    rverify_in_process("pause", "--state-dir", tmp_path / "state")
    terminal.expect(b"PAUSED")
    terminal.resize(150, 24)
    terminal.expect(b" {70}q quits")
    write(tmp_path / "new.json", "damaged").replace(tmp_path / "state" / "ledger.json")  # an empty one is rebuilt
    terminal.expect(b"this view is out of date")
    os.write(terminal.screen, b"q")
    terminal.expect(re.escape(LEAVE_SCREEN))
    assert terminal.command.wait() == 0
    assert termios.tcgetattr(terminal.device) == terminal.modes


def test_a_signal_leaves_the_terminal_as_it_was(terminal):
    terminal.command.send_signal(signal.SIGTERM)
    terminal.expect(re.escape(LEAVE_SCREEN))
    assert terminal.command.wait() == 143
    assert termios.tcgetattr(terminal.device) == terminal.modes
