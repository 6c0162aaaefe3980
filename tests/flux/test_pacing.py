"""When sched-rverify schedules and answers."""

import random
from collections import deque

import pytest

from rverify.plugins.fluxcore.sched.pacing import BURST, LONGEST_HOLD, Pacer

FULL = list(range(BURST))


def committing(*sizes):
    pacer = Pacer()
    for size in sizes:
        pacer.passed(size)
    return pacer


def test_a_job_that_comes_alone_waits_for_nothing():
    pacer = Pacer()
    for job in "ab":
        assert pacer.arrived()
        pacer.passed(1)
        assert pacer.committed([job], now=0) == [job]


def test_jobs_that_come_during_a_commit_gather_until_they_are_a_burst():
    pacer = committing(1)
    assert [pacer.arrived() for _ in FULL] == [False] * (BURST - 1) + [True]


def test_a_pass_that_starts_nothing_delays_nobody():
    assert committing(0).arrived()


def test_a_few_commits_that_overlap_are_each_answered_at_once():
    pacer = committing(1, 2, 1)
    assert [pacer.committed(list(jobs), now=0) for jobs in ("a", "bc", "d")] == [["a"], ["b", "c"], ["d"]]


def test_a_burst_is_answered_in_order_when_all_of_it_is_stored():
    pacer = committing(1, BURST, 1)
    assert pacer.committed(["first"], now=5) == pacer.committed(FULL, now=5.1) == []
    assert pacer.committed(["last"], now=5.2) == ["first", *FULL, "last"]


def test_a_burst_that_never_ends_is_answered_all_the_same():
    pacer = committing(*[BURST] * 9)
    sent = [len(pacer.committed(FULL, now=step * LONGEST_HOLD / 2)) for step in range(6)]
    assert sent == [0, 0, 3 * BURST, 0, 0, 3 * BURST]


@pytest.mark.parametrize("seed", range(20))
def test_every_job_is_answered_once_and_in_order(seed):
    chance, pacer = random.Random(seed), Pacer()
    waiting, commits, answered = [], deque(), []

    def schedule():
        pacer.passed(len(waiting))
        commits.append(waiting[:])
        waiting.clear()

    def end_a_commit():
        answered.extend(pacer.committed(commits.popleft(), now=0))
        if pacer.arrivals:
            schedule()

    for job in range(1000):
        waiting.append(job)
        if pacer.arrived():
            schedule()
        if chance.random() < 1 / (1 + seed**2):
            end_a_commit()
    while commits:
        end_a_commit()
    assert answered == list(range(1000))
