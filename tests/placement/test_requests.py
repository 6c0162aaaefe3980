"""Asking by model, by fraction and for host memory."""

from dataclasses import replace

import pytest
from support import node

from rverify import InputError, parse_jobs, parse_policy, place
from rverify.placement.model.gpu_requests import is_of_model, parse_fraction, parse_models
from rverify.placement.model.request import Request

A100 = "NVIDIA A100-SXM4-40GB"
V100 = "GV100GL [Tesla V100 SXM2 16GB]"


def placed(jobs, topology=None, **policy):
    return place(parse_jobs(jobs), topology or node("two-socket"), parse_policy(policy)).to_dict()["jobs"]


@pytest.mark.parametrize(
    ("model", "name", "matches"),
    [
        (A100, "a100", True),
        (A100, "A100 40GB", True),
        (A100, "A10", False),
        (A100, "A100-80GB", False),
        (A100, "A1*", True),
        (A100, "[AH]100", True),
        (A100, "H*", False),
        (V100, "v100", True),
        (V100, V100, True),
        ("NVIDIA GeForce RTX 4090", "rtx4090", True),
        ("NVIDIA GeForce RTX 4090", "4090", True),
        ("AMD Instinct MI250X", "MI250", False),
        (f"{A100} 3g.20gb", "3g.20gb", True),
        (f"{A100} 3g.20gb", "3g.40gb", False),
        (f"{A100} 3g.20gb", "a100", False),
        (f"{A100} MIG 3g.20gb 3g.20gb", A100, False),
        (f"{A100} MIG 1c.3g.20gb", "[AH]100", False),
        ("a100_1g.5gb", "a100", False),
        ("a100_1g.5gb", "a100_1g.5gb", True),
        (f"{A100} MIG 3g.20gb", "a100_3g.20gb", True),
        (f"{A100} MIG 3g.20gb", "A100*", True),
        ("AMD Instinct MI300X CPX", "MI300X", True),
        ("NVIDIA A10G", "a10g", True),
        ("GeForce GTX 1060 6G", "gtx1060", True),
        (f"{A100} 1g.5gb+me", "1g.5gb", False),
    ],
)
def test_a_model_matches_by_whole_words(model, name, matches):
    assert is_of_model(model, name) == matches


def test_models_as_people_list_them():
    assert parse_models("A100, T4|v100") == parse_models(["A100", " T4", "v100"]) == ("A100", "T4", "v100")
    assert parse_models(4090) == ("4090",)


def test_a_job_gets_the_mig_profile_that_it_names():
    topology = node("mig")
    profile = next(gpu.profile for gpu in reversed(topology.gpus) if gpu.is_mig)
    (job,) = placed([{"gpus": 1, "gpu_model": profile}], topology)
    assert [topology.gpu(gpu).profile for gpu in job["nodes"][0]["gpus"]] == [profile]


def test_a_model_typed_as_a_resource_gets_a_hint():
    (job,) = placed([{"gpus": 1, "resource": "V100"}])
    assert "gpu_model" in job["reason"]["message"]
    assert "v100.com" not in str(job)


@pytest.mark.parametrize(("fraction", "limit", "sessions"), [(0.1, 30, 3), (2 / 3, 3, 2), ("26 %", 4, 2), (1e-9, 9, 1)])
def test_a_fraction_is_rounded_up_and_no_further(fraction, limit, sessions):
    assert Request.of(gpus=1, gpu_fraction=fraction).need.sessions_of(limit) == sessions


@pytest.mark.parametrize("value", [0, 25, "150%", "-0.5", "half", "", "%", float("nan"), True])
def test_what_is_no_fraction_is_refused(value):
    with pytest.raises(InputError, match=r"such as 0\.25 or 25%"):
        parse_fraction(value)


@pytest.mark.parametrize(
    ("job", "cause"),
    [
        ({"gpus": 1, "sessions": 1, "gpu_fraction": 0.5}, "one or the other"),
        ({"gpu_model": "T4"}, "at least one GPU"),
        ({"nodes": 3, "tasks": 2}, "2 tasks cannot fill 3 nodes"),
    ],
)
def test_a_request_that_contradicts_itself_is_refused(job, cause):
    with pytest.raises(InputError, match=cause):
        parse_jobs([job])


def test_the_policy_overrides_the_topologys_memory():
    jobs = placed([{"count": 3, "memory": "4G"}], nodes=[{"resources": {"memory": "10G"}}])
    assert [job["state"] for job in jobs] == ["placed", "placed", "pending"]


def test_memory_is_for_each_task():
    topology = replace(node("two-socket"), memory=10 << 30)
    assert [job["state"] for job in placed([{"tasks": n, "memory": "4G"} for n in (3, 2)], topology)] == [
        "denied",
        "placed",
    ]


def test_memory_that_is_not_known_keeps_no_job_out():
    (job,) = placed([{"memory": "4T"}], replace(node("two-socket"), memory=None))
    assert job["state"] == "placed"
