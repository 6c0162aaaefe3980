"""The summary of a run, and `place --compare` and `--plot`."""

import subprocess
import sys
from xml.etree import ElementTree

import pytest
from support import limits, node, reported, rverify, write, xml

from rverify import Card, InputError, Machine, parse_jobs, parse_policy, parse_topology, place, synthesize

NODE = ["--topology", xml("two-socket")]  # 4 GPUs


def summary(jobs, policy=None):
    return place(parse_jobs(jobs), node("two-socket"), parse_policy(policy or {})).summary


def ratios(found):
    return [found[key] for key in ("allocation_ratio", "peak_allocation_ratio", "stranded_ratio")]


def test_capacity_is_stranded_only_while_a_job_waits_for_it():
    # 3 GPUs are held for 100 s, and a job waits through the last 50 of them. It then holds 2 GPUs for 100 s.
    found = summary([{"gpus": 3, "duration": 100}, {"gpus": 2, "duration": 100, "submit": 50}])
    assert ratios(found) == [(3 + 2) / 8, 3 / 4, 1 / 4 * 50 / 200]


def test_a_job_that_waits_for_another_or_is_denied_strands_nothing():
    jobs = [{"name": "a", "gpus": 1, "duration": 10}, {"gpus": 4, "duration": 10, "after": "a"}, {"gpus": 5}]
    assert ratios(summary(jobs)) == [5 / 8, 1, 0]


def test_jobs_that_never_end_are_summed_up_as_they_stand():
    found = summary([{"count": 5, "gpus": 1, "sessions": 3}], limits(4))
    assert ratios(found) == [3 / 4, 3 / 4, 3 / 16]


def test_wait_percentiles():
    found = summary([{"count": 100, "gpus": 4, "duration": 1}])
    assert [found[f"{key}_wait"] for key in ("p50", "p90", "p99", "max")] == [49, 89, 98, 99]


def test_nothing_to_sum_up():
    found = summary([], {"nodes": [{"gpus": [{"enabled": False}]}]})
    assert [*ratios(found), found["p50_wait"]] == [None] * 4


@pytest.mark.parametrize(
    ("job", "nodes", "message"),
    [
        (
            {"count": 100_000, "nodes": 100},
            100,
            "nodes and `after` names add up to 10,000,000, and the limit is 2,000,000",
        ),
        ({"count": 500_000, "gpus": 64}, 1, "jobs' GPUs add up to 32,000,000, and the limit is 16,000,000"),
        ({"count": 500_000, "exclusive": True}, 1, "jobs' GPUs add up to 32,000,000"),
        ({}, 50_000, "cluster is too large to simulate: its GPUs add up to 3,200,000, and the limit is 2,000,000"),
    ],
)
def test_a_study_that_could_never_finish_is_refused(job, nodes, message):
    large = parse_topology(synthesize(Machine(1, 8, cards=[Card()] * 64)))
    with pytest.raises(InputError, match=message):
        place(parse_jobs([{**job, "duration": 1}]), large, nodes=nodes)


def test_denied_jobs_do_not_count_towards_the_limit():
    assert summary([{"count": 20_000, "gpus": 1000}])["denied"] == 20_000


def test_the_runs_of_a_comparison_share_the_limit(tmp_path):
    jobs = write(tmp_path / "jobs.yaml", [{"count": 1_000_000}])
    assert "3,000,000 over 3 runs" in rverify("place", jobs, *NODE, "--compare", "load,pack,priority", status=2).stderr


@pytest.fixture
def study(tmp_path):
    """Spread over the GPUs, the shared jobs keep the whole-GPU job waiting."""
    jobs = [{"count": 4, "gpus": 1, "sessions": 1, "duration": "1h"}, {"gpus": 2, "duration": "1h"}]
    return ["place", write(tmp_path / "jobs.yaml", jobs), *NODE, "--max-sessions", 4]


def test_modes_and_policy_files_side_by_side(tmp_path, study):
    policy = write(tmp_path / "a,b.yaml", {"mode": "pack"})
    runs = reported(*study, "--compare", "load, Pack", "--compare", policy)["runs"]
    assert [(run["name"], run["summary"]["max_wait"]) for run in runs] == [
        ("load", 3600),
        ("pack", 0),
        (str(policy), 0),
    ]
    assert runs[1] == {"name": "pack", **reported(*study, "--mode", "pack")}
    rows = [line.split() for line in rverify(*study, "--compare", "load,pack").stdout.splitlines()]
    assert rows[0] == ["load", "pack"]
    assert ["longest", "wait", "1h", "0s"] in rows


def test_a_slip_is_caught_before_the_run(tmp_path, study):
    assert "did you mean 'pack'" in rverify(*study, "--compare", "load,pakc", status=2).stderr
    assert ".png" in rverify(*study, "--plot", tmp_path / "plot.doc", status=2).stderr
    assert not rverify(*study, "--plot", tmp_path / "absent/plot.png", status=2).stdout
    (tmp_path / "folder.png").mkdir()
    assert not rverify(*study, "--plot", tmp_path / "folder.png", status=2).stdout


def test_a_comparison_says_where_the_reasons_are(study):
    assert "says why" not in rverify(*study, "--compare", "load,dense").stdout
    assert "says why" in rverify(*study, "--gpus", 0, "--compare", "load,dense", status=1).stdout


def test_the_plot_names_each_run_and_a_name_stays_text(tmp_path, study):
    pytest.importorskip("matplotlib")
    policy = write(tmp_path / "_$x^$<b>", {"mode": "pack"})
    command = [sys.executable, "-m", "rverify", *map(str, study), "--compare", f"load,{policy.name}", "--plot", "p.svg"]
    subprocess.run(command, cwd=tmp_path, check=True)
    texts = [each.text for each in ElementTree.parse(tmp_path / "p.svg").findall(".//{*}text")]
    assert "load:  37.5% allocated, 25.0% stranded, mean wait 12m" in texts
    assert "_$x^$<b>:  75.0% allocated, 0.0% stranded" in texts


def test_without_matplotlib_the_extra_is_named(tmp_path, study):
    write(tmp_path / "matplotlib.py", "raise ImportError")
    done = rverify(*study, "--plot", tmp_path / "p.png", status=2, env={"PYTHONPATH": str(tmp_path)})
    assert "rverify[plot]" in done.stderr
