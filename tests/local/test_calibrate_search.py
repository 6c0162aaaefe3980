"""The parts of `calibrate` that start no process: the search, the ranking, the policy's text and the host's memory."""

from collections import Counter
from dataclasses import replace
from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import node, write

from rverify import load_policy
from rverify.local.calibrate.host_memory import available_memory
from rverify.local.calibrate.policy import policy_text, priorities_of
from rverify.local.calibrate.records import Settings, Skipped, Trial, Tried
from rverify.local.calibrate.search import find_limit

GPUS = node("two-socket").gpus


class Scripted:
    """Stands in for the runner of trials. `result_of(copies, attempt)` gives each result, and attempts count from 1."""

    def __init__(self, result_of, fitting=1000):
        self.result_of, self.fitting = result_of, fitting
        self.trials, self.time_limits = [], []

    def copies_that_fit_in_memory(self):
        return self.fitting

    def run(self, copies, time_limit, result_if_late):
        self.time_limits.append(time_limit)
        attempt = 1 + sum(trial.copies == copies for trial in self.trials)
        return Trial(copies, self.result_of(copies, attempt), 2.0)

    def search(self, max_copies=64, within=None):
        return find_limit(self, Settings(max_copies, within), self.trials.append)


def up_to(limit, beyond="failed"):
    return lambda copies, _: "succeeded" if copies <= limit else beyond


def test_every_limit_is_found_in_few_trials():
    for limit in range(1, 64):
        runner = Scripted(up_to(limit))
        assert runner.search() == (limit, "failed")
        assert len(runner.trials) <= 16
        assert max(trial.copies for trial in runner.trials) <= 2 * limit


@given(st.sets(st.tuples(st.integers(1, 20), st.integers(1, 3)), max_size=25), st.integers(1, 20))
def test_a_flaky_command_gets_a_limit_that_succeeded_three_times_and_is_below_every_failure(failures, max_copies):
    runner = Scripted(lambda *trial: "failed" if trial in failures else "succeeded")
    limit, _ = runner.search(max_copies)
    successes = Counter(trial.copies for trial in runner.trials if trial.result == "succeeded")
    failed = [trial.copies for trial in runner.trials if trial.result == "failed"]
    assert limit == (min(failed, default=max_copies + 1) - 1 or None)
    assert limit is None or successes[limit] == 3


def test_a_command_that_never_fails_stops_at_the_ceiling_or_the_hosts_memory():
    assert Scripted(up_to(inf)).search(max_copies=11) == (11, "max-copies")
    short_of_memory = Scripted(up_to(inf), fitting=5)
    assert short_of_memory.search() == (5, "host-memory")
    assert max(trial.copies for trial in short_of_memory.trials) == 5
    assert Scripted(up_to(inf), fitting=0).search() == (1, "host-memory")


def test_copies_that_do_not_overlap_prove_nothing_and_are_tried_again():
    assert Scripted(up_to(6, beyond="no-overlap")).search() == (6, "no-overlap")
    once = Scripted(lambda *trial: "no-overlap" if trial == (4, 1) else up_to(6)(*trial))
    assert once.search() == (6, "failed")


def test_only_the_first_copy_may_take_for_ever():
    unlimited, limited = Scripted(up_to(inf)), Scripted(up_to(inf))
    unlimited.search(max_copies=2)
    assert unlimited.time_limits == [inf, 14, 14, 18, 18, 18]
    limited.search(max_copies=2, within=3)
    assert set(limited.time_limits) == {3}


def measured(gpu, *seconds):
    return Tried(gpu, 2, "max-copies", [Trial(1, "succeeded", each) for each in seconds])


@pytest.mark.parametrize(
    ("times", "priorities"),
    [
        ([(3, 3, 3), (1, 1, 1), (2, 2, 2)], [1, 3, 2]),
        ([(10, 10, 10), (10.4, 10.4, 10.4), (20, 20, 20)], [2, 2, 1]),
        ([(30, 10, 10), (10, 10, 10)], [1, 1]),  # the first run of all fills the caches
        ([(10, 12, 13), (12, 12, 12)], [1, 1]),  # the times are noisy
        ([(0.01, 0.01, 0.01), (0.02, 0.02, 0.02)], [1, 1]),
        ([(10, 10, 10), (10.4, 10.4, 10.4), (10.8, 10.8, 10.8)], [2, 2, 1]),  # near ties do not chain
    ],
)
def test_faster_gpus_go_first_and_those_within_the_noise_are_equal(times, priorities):
    assert priorities_of([measured(gpu, *each) for gpu, each in zip(GPUS, times)]) == dict(enumerate(priorities))


@pytest.mark.parametrize(
    "text", ["a\nmode: pack", "a\rb\x85c\u2028mode: pack", "caf\udce9 日本 \x1b[2J \ufffe", "x" * 10**5]
)
def test_any_text_stays_a_comment(tmp_path, text):
    results = [measured(replace(GPUS[0], model=text), 1), Skipped(GPUS[1], text)]
    written = policy_text(results, Settings(2), ["sh", "-c", text])
    assert written.isascii()
    assert "# Command: sh -c " in written
    rules = [{"ids": 0, "max_sessions": 2, "priority": 1}]
    expected = write(tmp_path / "expected", {"mode": "priority", "nodes": [{"gpus": rules}]})
    assert load_policy(write(tmp_path / "policy.yaml", written)) == load_policy(expected)


@pytest.mark.parametrize(
    ("line", "folder", "names", "unlimited"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current", "inactive_file"), "max"),
        (
            "4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_active_file"),
            2**63,
        ),
    ],
)
def test_a_cgroup_above_this_process_limits_its_memory(tmp_path, line, folder, names, unlimited):
    limit, usage, cache = names
    job = tmp_path / "sys/fs/cgroup" / folder / "job"
    (job / "step").mkdir(parents=True)
    (tmp_path / "proc/self").mkdir(parents=True)
    write(tmp_path / "proc/self/cgroup", f"7:cpu,cpuacct:/other\n{line}\n")
    write(job / "step" / limit, f"{unlimited}\n")
    write(job / "step" / usage, "10\n")
    assert available_memory(tmp_path) > 10**6
    write(job / limit, "9000\n")
    write(job / usage, "5000\n")
    write(job / "memory.stat", f"anon 4000\n{cache} 1000\n")
    assert available_memory(tmp_path) == 5000
