"""Time `jobs`, `status` and a submission in a state directory that has many ended jobs on record."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import FIXTURES, RVERIFY, Row, at_most, command, compared, cpu_seconds, in_turns, print_goals
from rverify.local.store.directory import StateDirectory
from rverify.local.store.job_record import JobRecord, Outcome

_FEW = 10_000
_MANY = 100_000
_ROUNDS = 3
_ROUNDS_OF_A_SHORT_COMMAND = 15


def run() -> None:
    """Print how the CPU time of each command grows with the number of records."""
    with tempfile.TemporaryDirectory() as folder:
        print_goals(_growth({count: _state_directory(Path(folder, str(count)), count) for count in (0, _FEW, _MANY)}))


def _state_directory(path: Path, count: int) -> Path:
    """Make a state directory with the records of a sweep of that many jobs, of which one in ten has failed."""
    command(RVERIFY, "init", "--topology", FIXTURES / "two-cpu.xml", "--state-dir", path)()
    files = StateDirectory(path).job_files
    now = time.time()
    for number in range(1, count + 1):
        state, status = ("done", 0) if number % 10 else ("failed", 1)
        record = JobRecord(
            id=str(number),
            name=f"sweep:{number}",
            command=f"python train.py --seed {number}",
            user=os.geteuid(),
            submitted=now - 120,
            supervisor=None,
            outcome=Outcome(state, status, now - 60, now),
            directory="/home/user1/sweep",
            start=now - 60,
            gpus=(number % 4,),
        )
        files.write(record)
    (path / "ledger.json").unlink()  # the next `run` makes one that counts on from the last record
    command(RVERIFY, "run", "--state-dir", path, "--", "true")()
    return path


def _growth(paths: dict[int, Path]) -> Iterator[Row]:
    def seconds(words: list[str], counts: tuple[int, int], rounds: int) -> list[float]:
        name, *rest = words
        work = {str(count): command(RVERIFY, name, "--state-dir", paths[count], *rest) for count in counts}
        return list(in_turns(work, rounds, cpu_seconds).values())

    for words in (["jobs", "--all"], ["jobs", "--all", "--json"]):
        many, few = seconds(words, (_MANY, _FEW), _ROUNDS)
        yield at_most(f"`{' '.join(words)}`: {_MANY:,} records against {_FEW:,}", many, few, 12)
    for words in (["run", "--", "true"], ["jobs"], ["status"]):
        many, none = seconds(words, (_MANY, 0), _ROUNDS_OF_A_SHORT_COMMAND)
        yield compared(f"`{' '.join(words)}`: {_MANY:,} records against none", many, none)
