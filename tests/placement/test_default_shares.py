"""The policy's `default_sessions` and `session_memory`, and the advice to set the latter."""

import random
import re
from dataclasses import replace

import pytest
from placement_support import GIB, random_cluster, random_request, sometimes
from support import limits, node, rverify_in_process, seeds, write, xml

from rverify import InputError, parse_jobs, parse_policy, place
from rverify.formats.history import job_list_keys
from rverify.placement.allocate.index import node_index
from rverify.placement.allocate.node.fit import best_fit
from rverify.placement.allocate.node.node_types import NodeType
from rverify.placement.allocate.pool import Pool
from rverify.placement.allocate.unmatched import unmatched_rules
from rverify.placement.model.job import Job
from rverify.placement.model.jobspecs import job_from_jobspec
from rverify.placement.model.node import GpuCondition, Node, nodes_of
from rverify.placement.model.node_table import NodeTable
from rverify.placement.model.request import Request
from rverify.placement.report.explain import Explainer
from rverify.placement.schedule import commands
from rverify.placement.schedule.engine import Engine
from rverify.placement.schedule.snapshot import Snapshot
from rverify.plugins.slurm.slurmd.offer import NodeOffer

WHOLE = None  # the sessions of a share that is a whole GPU


def with_memory(*sizes):
    """Return a node of 4 GPUs that have this much memory each, in GiB."""
    topology = node("two-socket")
    gpus = tuple(replace(gpu, memory=size and int(size * GIB)) for gpu, size in zip(topology.gpus, sizes))
    return replace(topology, gpus=gpus)


NODE = with_memory(16, 16, 16, 16)


def gpu_rules(*rules, **policy):
    return {"nodes": [{"gpus": list(rules)}], **policy}


BY_MEMORY = gpu_rules({"session_memory": "1G"})


def play(jobs, policy, topology=NODE):
    return place(parse_jobs(jobs), topology, parse_policy(policy)).jobs


def sessions_of(job):
    """Return the sessions that a job has of each of its GPUs, by id."""
    grants = job.grants if isinstance(job, Job) else job.nodes
    return {share.id: share.sessions for grant in grants for share in grant.shares}


def sessions_taken(job, policy):
    (placed,) = play([job], policy)
    return list(sessions_of(placed).values())


@pytest.mark.parametrize(
    ("job", "sessions"),
    [
        ({"gpus": 1}, [2]),
        ({"gpus": 1, "gpu_memory": "9G"}, [2]),
        ({"gpus": 3}, [2, 2, 2]),
        ({"gpus": 1, "tasks": 8}, [4, 4, 4, 4]),
        ({"gpus": 1, "sessions": 1}, [1]),
        ({"gpus": 1, "gpu_fraction": 0.75}, [3]),
        ({"gpus": 2, "gpu_exclusive": True}, [WHOLE, WHOLE]),
        ({"gpus": 1, "exclusive": True}, [WHOLE] * 4),
        ({"cores": 1}, []),
    ],
)
def test_the_default_is_for_a_job_that_names_no_share(job, sessions):
    assert sessions_taken(job, limits(4, default_sessions=2)) == sessions


def test_the_json_of_place_has_the_sessions_that_the_policy_gave():
    by_default, asked = play([{"gpus": 1}, {"gpus": 1, "sessions": 2}], limits(4, default_sessions=2))
    assert by_default.to_dict()["nodes"][0]["sessions"] == [2]
    assert "sessions" not in asked.to_dict()["nodes"][0]


def test_a_gpu_with_fewer_sessions_than_the_default_gives_what_it_has():
    policy = limits(1, 2, 3, 6, default_sessions=3, mode="pack")
    *placed, waiting = play([{"gpus": 1, "count": 6}], policy)
    assert [sessions_of(job) for job in placed] == [{0: WHOLE}, {1: 2}, {2: 3}, {3: 3}, {3: 3}]
    assert waiting.state == "pending"
    assert waiting.reason.message.startswith("wants the default share of 1 GPU")


def test_where_no_gpu_is_shared_the_default_changes_nothing():
    jobs = [{"gpus": 1, "tasks": 3}, {"gpus": 2}, {"gpus": 1, "tasks": 5}]
    with_default = [job.to_dict() for job in play(jobs, {"default_sessions": 2})]
    assert with_default == [job.to_dict() for job in play(jobs, {})]


def test_the_default_keeps_within_the_limit_of_a_job_type():
    policy = limits(8, default_sessions=4, job_types={"small": {"max_sessions": 3}})
    assert sessions_taken({"gpus": 1, "type": "small"}, policy) == [3]


def test_a_job_whose_default_share_could_never_fit_takes_whole_gpus_as_before():
    policy = limits(8, default_sessions=4, nodes=[{"max_sessions": 4}])
    assert sessions_taken({"gpus": 1}, policy) == [4]
    assert sessions_taken({"gpus": 2}, policy) == [WHOLE, WHOLE]


@pytest.mark.parametrize(
    ("job", "sessions"),
    [
        ({"gpu_memory": "4G"}, [4]),
        ({"gpu_memory": "4097M"}, [5]),
        ({"gpu_memory": "1M"}, [1]),
        ({"gpu_memory": "3G", "gpus": 2}, [3, 3]),
        ({"gpu_memory": "3G", "tasks": 8}, [6, 6, 6, 6]),
        ({"gpu_memory": "4G", "sessions": 1}, [1]),
        ({"gpu_memory": "4G", "gpu_fraction": 0.5}, [8]),
        ({"gpu_memory": "4G", "gpu_exclusive": True}, [WHOLE]),
        ({}, [WHOLE]),
    ],
)
def test_a_job_that_names_only_its_memory_takes_enough_sessions(job, sessions):
    assert sessions_taken({"gpus": 1, **job}, BY_MEMORY) == sessions


def test_memory_goes_before_the_default_and_may_be_asked_for_as_a_resource():
    resources = {"example.com/vgpu": {"memory_resource": "example.com/vgpu-memory"}}
    policy = {**BY_MEMORY, "default_sessions": 3, "gpu_resources": resources}
    assert sessions_taken({"gpus": 1}, policy) == [3]
    assert sessions_taken({"gpus": 1, "gpu_memory": "1G"}, policy) == [1]
    assert sessions_taken({"resources": {"example.com/vgpu-memory": "5G"}}, policy) == [5]


def test_a_job_may_use_the_memory_beyond_the_last_whole_session():
    fits, too_large = play(
        [{"gpus": 1, "gpu_memory": size} for size in ("15.5G", "16G")], BY_MEMORY, with_memory(*[15.75] * 4)
    )
    assert list(sessions_of(fits).values()) == [15]
    assert (too_large.state, too_large.reason.code) == ("denied", "gpu-memory")


def test_each_gpu_counts_the_memory_in_its_own_sessions():
    policy = gpu_rules(
        {"ids": 0, "session_memory": "1G"}, {"ids": 1, "session_memory": "4G"}, {"ids": 2, "max_sessions": 4}
    )
    (job,) = play([{"gpus": 4, "gpu_memory": "5G"}], policy)
    assert sessions_of(job) == {0: 5, 1: 2, 2: WHOLE, 3: WHOLE}


@pytest.mark.parametrize("limit", [{"max_sessions": 3}, {"job_types": ["small"]}], ids=["node", "type"])
@pytest.mark.parametrize("mode", ["load", "dense"])
def test_a_gpu_that_is_taken_whole_counts_as_one_session_against_other_limits(limit, mode):
    rules = [{"ids": 0, "session_memory": "1G"}, {"ids": 1, "max_sessions": 4}, {"ids": "2-3", "enabled": False}]
    policy = {"mode": mode, "nodes": [{"gpus": rules, **limit}], "job_types": {"small": {"max_sessions": 3}}}
    jobs = play([{"gpus": 1, "gpu_memory": "2G", "type": "small", "count": 3}], policy)
    assert [job.state for job in jobs] == ["placed", "placed", "pending"]
    assert {**sessions_of(jobs[0]), **sessions_of(jobs[1])} == {0: 2, 1: WHOLE}


def test_a_share_counts_against_its_user_as_its_part_of_the_gpu():
    policy = {**BY_MEMORY, "users": [{"max_gpus": 0.5}]}
    jobs = play([{"gpus": 1, "gpu_memory": "4G", "count": 3, "user": "user1"}], policy)
    assert [job.reason and job.reason.code for job in jobs] == [None, None, "user-limit"]


def test_a_limit_of_one_gpu_is_worded_in_the_singular():
    jobs = play(
        [{"gpus": 1, "gpu_memory": "12G", "count": 2, "user": "user1"}], {**BY_MEMORY, "users": [{"max_gpus": 1}]}
    )
    assert jobs[1].reason.message.endswith("user1 holds 0.75 GPU and may hold 1 GPU.")


def test_under_a_limit_a_job_goes_where_its_share_is_small_enough():
    policy = gpu_rules({"ids": 3, "session_memory": "1G"}, users=[{"max_gpus": 0.5}])
    small, large = play([{"gpus": 1, "gpu_memory": size, "user": size} for size in ("8G", "9G")], policy)
    assert sessions_of(small) == {3: 8}
    assert (large.state, large.reason.code) == ("denied", "user-limit")


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([{"session_memory": "2G"}], [7, 20, 1, 1]),
        ([{"session_memory": "2G"}, {"ids": 3, "memory": "8G"}], [7, 20, 1, 4]),
        ([{"max_sessions": 3}, {"session_memory": "2G"}], [7, 20, 1, 3]),
        ([{"session_memory": "2G"}, {"ids": 1, "max_sessions": 3}], [7, 3, 1, 1]),
        ([{"session_memory": "2G", "max_sessions": 3}], [3, 3, 3, 3]),
    ],
)
def test_the_limit_is_the_memory_over_a_session_s_for_slurm_too(rules, expected):
    topology = with_memory(15.75, 40, 1, None)
    policy = parse_policy(gpu_rules(*rules))
    assert [gpu.limit for gpu in NodeType.of(Node(0, "n0", topology), policy).gpus] == expected
    offer = NodeOffer(topology, policy, "n0")
    assert [offer.shards(gpu) for gpu in offer.gpus] == expected


def test_gres_conf_writes_the_shards_and_says_that_slurm_has_no_default(tmp_path):
    rules = [{"memory": "16G", "session_memory": "2G"}, {"ids": 1, "memory": "40G"}]
    policy = write(tmp_path / "policy.yaml", gpu_rules(*rules, default_sessions=1))
    done = rverify_in_process("slurm", "gres-conf", xml("unequal"), "--policy", policy)
    assert dict(re.findall(r"Name=shard Type=\w+ File=/dev/nvidia(\d) Count=(\d+)", done.stdout)) == {
        "0": "8",
        "1": "20",
        "2": "8",
    }
    assert "default_sessions: a job gets shards only if it asks" in " ".join(done.stderr.split())


def test_a_gpu_of_unknown_memory_gets_a_warning():
    def warnings(topology):
        return list(map(str, unmatched_rules(NodeTable(nodes_of(topology, 1)), parse_policy(BY_MEMORY))))

    (warning,) = warnings(with_memory(16, 16, None, None))
    assert warning.startswith("session_memory: the memory of GPUs 2-3 on node0 is not known")
    assert not warnings(NODE)


@pytest.mark.parametrize(
    ("policy", "cause"),
    [
        (gpu_rules({"session_memory": 0}), "at least 1M"),
        (gpu_rules({"session_memory": "512K"}), "at least 1M"),
        (gpu_rules({"session_memory": 4}), "give a unit, such as 4G"),
        (gpu_rules({"session_memory": ""}), "session_memory"),
        ({"default_sessions": 0}, "default_sessions"),
        ({"default_sessions": ""}, "default_sessions"),
    ],
)
def test_a_value_that_makes_no_sense_is_refused(policy, cause):
    with pytest.raises(InputError, match=cause):
        parse_policy(policy)


def test_whole_gpus_and_sessions_cannot_both_be_asked_for():
    with pytest.raises(InputError, match="whole GPUs cannot be shared"):
        parse_jobs([{"gpus": 1, "sessions": 1, "gpu_exclusive": True}])


def test_a_history_says_what_each_job_asked_for():
    asked = [{"gpus": 1}, {"gpus": 1, "gpu_exclusive": True}, {"gpus": 1, "exclusive": True}]
    for keys, entry in zip(asked, parse_jobs(asked)):
        assert job_list_keys(entry.job._replace(name="")) == {**keys, "cores": 1}


@pytest.mark.parametrize(
    ("command", "options", "sessions"),
    [
        (["./train"], {}, 1),
        (["./train"], {"exclusive": True}, 0),
        (["flux", "broker", "job.sh"], {}, 0),
        (["/usr/bin/flux", "start"], {}, 0),
        (["flux", "broker"], {"sessions": 2}, 2),
        (["flux", "broker"], {"memory": "3G"}, 3),
    ],
)
def test_a_job_that_starts_a_flux_instance_takes_whole_gpus_unless_it_says_how_much(command, options, sessions):
    slot = {"type": "slot", "count": 1, "with": [{"type": "core", "count": 1}, {"type": "gpu", "count": 1}]}
    jobspec = {"resources": [slot], "tasks": [{"command": command}], "attributes": {"system": {"rverify": options}}}
    engine = Engine(Snapshot(nodes_of(NODE, 1), parse_policy({**BY_MEMORY, "default_sessions": 1})))
    assert engine.resolved(job_from_jobspec("1", jobspec).request).need.sessions == sessions


def test_a_new_policy_gives_waiting_jobs_a_new_share_and_leaves_running_jobs_theirs():
    one_gpu = {"ids": "1-3", "enabled": False}
    engine = Engine(Snapshot(nodes_of(NODE, 1), parse_policy(gpu_rules({"session_memory": "1G"}, one_gpu))))

    def running_after(command):
        engine.apply(command, 0)
        engine.apply(commands.Schedule(), 0)
        return {job.id: sessions_of(job)[0] for job in engine.running.values()}

    request = Request.of(gpus=1, gpu_memory=4 * GIB)
    running_after(commands.Set(gpu_rules({"max_sessions": 6})))
    running_after(commands.Submit(Job("a", request)))
    running_after(commands.Submit(Job("b", request)))
    assert running_after(commands.Submit(Job("c", request))) == {"a": 4}
    assert running_after(commands.Set(gpu_rules({"session_memory": "2G", "max_sessions": 6}))) == {"a": 4, "b": 2}
    engine.apply(commands.Set({}, reset=True), 0)
    running_after(commands.SetPolicy(parse_policy(gpu_rules(one_gpu))))
    running_after(commands.Finish("a"))
    assert running_after(commands.Finish("b")) == {"c": WHOLE}


@pytest.mark.parametrize(
    ("holder", "job", "policy", "is_advised"),
    [
        ({"gpu_memory": "8G"}, {"gpu_memory": "8G"}, {}, True),
        ({"sessions": 1}, {"gpu_memory": "8G", "sessions": 1}, {}, True),
        ({"gpu_memory": "8G"}, {"gpu_memory": "2G", "gpus": 2, "tasks": 2}, {}, True),
        ({}, {"gpu_memory": "8G"}, {"default_sessions": 1}, True),
        ({"gpu_memory": "8G"}, {"gpu_memory": "9G"}, {}, False),
        ({"gpu_memory": "8G"}, {}, {}, False),
        ({"gpu_memory": "8G"}, {"gpu_memory": "8G", "gpu_exclusive": True}, {}, False),
        ({"gpu_memory": "8G", "gpu_exclusive": True}, {"gpu_memory": "8G"}, {}, False),
        ({}, {"gpu_memory": "8G"}, {}, False),
        ({"gpu_memory": "8G"}, {"gpu_memory": "8G", "cores": len(NODE.cores)}, {}, False),
        ({"sessions": 2}, {"gpu_memory": "8G", "sessions": 1}, limits(2), False),
    ],
)
def test_session_memory_is_suggested_only_where_it_would_let_the_job_start(holder, job, policy, is_advised):
    *_, waiting = play([{"gpus": 1, "count": 4, **holder}, {"gpus": 1, **job}], policy)
    assert waiting.state == "pending"
    assert ("set session_memory" in waiting.reason.message) == is_advised


def test_session_memory_is_not_suggested_for_gpus_in_exclusive_process_mode():
    engine = Engine(Snapshot(nodes_of(NODE, 1), parse_policy({})))
    for job_id in "ab":
        engine.apply(commands.Submit(Job(job_id, Request.of(gpus=4, gpu_memory=GIB))), 0)
    engine.apply(commands.Schedule(), 0)
    assert "session_memory" in Explainer(engine, 0).reason(engine.waiting["b"]).message
    engine.apply(commands.SetConditions(0, {0: GpuCondition(exclusive_process=True)}), 0)
    assert "session_memory" not in Explainer(engine, 0).reason(engine.waiting["b"]).message


def random_cluster_with_defaults(rng, count):
    nodes, policy = random_cluster(rng, count)
    for rule in policy["nodes"]:
        rule["gpus"] += [{"ids": gpu, **sometimes(rng, session_memory=rng.choice(["3G", "4G"]))} for gpu in range(4)]
    return nodes, parse_policy({**policy, **rng.choice([{}, {"default_sessions": 1}, {"default_sessions": 2}])})


@seeds(12, quick=1)
def test_the_index_finds_the_best_node_for_a_share_that_varies(seed, monkeypatch):
    monkeypatch.setattr(node_index, "MAX_LOCALITY_MISSES", 1000)
    rng = random.Random(seed)
    nodes, policy = random_cluster_with_defaults(rng, 40)
    engine = Engine(Snapshot(nodes, policy))
    pool = Pool(NodeTable(nodes), policy)
    requests = (engine.resolved(random_request(rng)) for _ in range(400))
    varying = [request for request in requests if request.need.sessions_vary]
    assert len(varying) > 10
    for request in varying:
        fits = {rank: best_fit(state, request.need) for rank, state in pool.index.states.items()}
        expected = sorted((fit.score, rank) for rank, fit in fits.items() if fit)
        assert [rank for rank, _ in pool.index.best_first(request.need, pool.all_nodes)] == [r for _, r in expected]
        pool.allocate(request)


@seeds(20, quick=3)
def test_no_limit_is_passed_and_no_job_is_left_waiting_by_the_cache(seed):
    rng = random.Random(seed)
    engine = Engine(Snapshot(*random_cluster_with_defaults(rng, 3)))
    for now in range(100):
        if engine.running and rng.random() < 0.35:
            engine.apply(commands.Finish(rng.choice(list(engine.running))), now)
        else:
            engine.apply(commands.Submit(Job(str(now), random_request(rng), duration=1000 - 2 * now)), now)
        engine.apply(commands.Schedule(), now)
        assert not Engine(engine.snapshot()).apply(commands.Schedule(), now)
        for rank in range(3):
            state = engine.state_of(rank)
            assert all(used <= gpu.limit for used, gpu in zip(state.sessions, state.node_type.gpus))
            assert min(state.free_memories) >= 0
