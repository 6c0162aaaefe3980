import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import r_dict

from rverify import IdSet, InputError, ResourceSet
from rverify.rspec.constraints import matching_ranks

ids = st.sets(st.integers(0, 3))
holdings = st.dictionaries(st.integers(0, 5), st.tuples(ids, ids).filter(any))


def from_holdings(held):
    groups = [(str(rank), str(IdSet(cores)), str(IdSet(gpus))) for rank, (cores, gpus) in held.items()]
    return ResourceSet.from_dict(r_dict(*groups, hosts=",".join(f"n{rank}" for rank in sorted(held))))


def members(r):
    return {
        (rank, host, kind, id_)
        for rank, host in zip(r.ranks, r.hosts)
        for kind, held in enumerate(r.holding(rank))
        for id_ in held
    }


@given(holdings, holdings, st.sampled_from([operator.or_, operator.and_, operator.sub]))
def test_set_operations_agree_with_set(a, b, combine):
    x, y = from_holdings(a), from_holdings(b)
    assert members(combine(x, y)) == combine(members(x), members(y))
    assert (x <= y) == (members(x) <= members(y))


def test_properties_times_and_scheduling_survive():
    data = r_dict(("0-1", "0-3", "0"), hosts="n[1-2]", nslots=2, properties={"fast": "1"}, starttime=5, expiration=9.5)
    data["scheduling"] = {"writer": "other", "graph": [1, {"x": None}]}
    assert ResourceSet.from_dict(data).to_dict() == data


def test_a_billion_like_ranks_stay_one_group():
    r = ResourceSet.from_dict(r_dict(("0-999999999", "4-7"), hosts="n[0-999999999]"))
    assert str(r.only(IdSet([999_999_998])).reranked().hosts) == "n999999998"
    assert len((r - r.only(IdSet([5]))).groups) == 1


def test_sets_on_different_hosts_do_not_combine():
    with pytest.raises(InputError, match="a in one R, b in the other"):
        ResourceSet.of_node("a", 0) | ResourceSet.of_node("b", 0)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (r_dict(("0-1", "0")), "1 host for 2 ranks"),
        (r_dict(("0", "0"), ("0", "1")), "two entries"),
        (r_dict(("0", "0-70000")), "core: .* 65535"),
        (r_dict(("0", "0"), starttime=9, expiration=5), "before starttime"),
        (r_dict(("0", "0"), starttime="soon"), "starttime must be a number"),
        (r_dict(("0", "0"), starttime=10**400), "starttime must be a number"),
        (r_dict(("0", "0"), properties={"a|b": "0"}), "property"),
        ({"version": 1, "execution": {"R_lite": [{"rank": "0", "children": {"gpus": "0"}}]}}, "unknown key 'gpus'"),
        ({"version": 1, "resources": [], "tasks": []}, "jobspec"),
    ],
)
def test_bad_r_names_its_cause(data, cause):
    with pytest.raises(InputError, match=cause):
        ResourceSet.from_dict(data)


def with_share(gpu=(), version=1, **resources):
    node = {"gpus": [{"id": 1, "sessions": 1, **dict(gpu)}], "resources": resources}
    scheduling = {"rverify": {"version": version, "hosts": {"n0": [node]}}}
    return ResourceSet.from_dict({**ResourceSet.of_node("n0", "0").to_dict(), "scheduling": scheduling})


@pytest.mark.parametrize("value", [float("inf"), float("nan"), "9" * 400, -1, 0.5, None])
@pytest.mark.parametrize("key", ["id", "sessions", "max_sessions", "memory", "scratch"])
def test_a_share_holds_only_whole_numbers(key, value):
    r = with_share(scratch=value) if key == "scratch" else with_share({key: value})
    with pytest.raises(InputError, match=f"'{key}' must be a whole number"):
        r.with_shared_gpus()


@pytest.mark.parametrize("spell", [int, float, str])
def test_a_share_that_another_tool_rewrote_reads_the_same(spell):
    r = with_share({"id": spell(2)}, version=spell(1), scratch=spell(2**70))
    assert r.with_shared_gpus().holding(0).gpus == IdSet([2])


@pytest.mark.parametrize(
    ("constraint", "ranks"),
    [
        ({}, "0-3"),
        ({"properties": ["fast"]}, "1-2"),
        ({"properties": ["^fast"]}, "0,3"),
        ({"properties": ["absent"]}, ""),
        ({"or": [{"ranks": ["0"]}, {"hostlist": ["n[2-9]"]}]}, "0,2-3"),
        ({"and": [{"properties": ["fast"]}, {"not": [{"ranks": ["1"]}]}]}, "2"),
        ({"or": []}, "0-3"),
        ({"not": []}, ""),
    ],
)
def test_constraints(constraint, ranks):
    def ranks_of(hosts):
        return IdSet(rank for rank in range(4) if f"n{rank}" in hosts)

    assert str(matching_ranks(constraint, IdSet(range(4)), {"fast": IdSet([1, 2])}, ranks_of)) == ranks
