import pytest

from rverify.rspec.scheduling import GpuShare, JobShare, NodeShare, read_share, with_share, without_share

SHARE = JobShare((NodeShare("n0", (GpuShare(2, sessions=1, max_sessions=4),)),))
SHORTHAND = "fluxion:jgf_shorthand"
SITES_AND_WRITERS = [
    (None, SHORTHAND),
    ({"site": "data"}, SHORTHAND),
    ({"graph": {"nodes": []}}, None),
    ({"writer": SHORTHAND, "graph": {"nodes": []}}, SHORTHAND),
    ({"writer": "TreePool", "children": []}, "TreePool"),
]


@pytest.mark.parametrize(("site", "writer"), SITES_AND_WRITERS)
def test_the_record_is_added_to_the_sites_key_and_comes_off_again(site, writer):
    scheduling = with_share(site, SHARE.to_dict())
    assert scheduling.get("writer") == writer
    assert read_share(scheduling, ["n0"]) == SHARE
    assert without_share(scheduling) == site
    assert with_share(site, None) == site


def test_an_enclosing_jobs_record_is_never_passed_on():
    released = {"writer": "rverify", "rverify": SHARE.to_dict()}
    assert with_share(released, None) is None
    assert with_share(released, {"version": 1}) == {"writer": SHORTHAND, "rverify": {"version": 1}}
