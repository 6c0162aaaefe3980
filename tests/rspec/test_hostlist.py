import pytest
from hypothesis import given
from hypothesis import strategies as st

from rverify import Hostlist, IdSet, InputError

names = st.lists(st.from_regex(r"(n|gpu-|r1n)(0?[0-9]|1[0-2]|100)?(-ib)?", fullmatch=True), max_size=12)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("", ""),
        ("foox,fooy,fooz", "foox fooy fooz"),
        ("[1-3,5-6]", "1 2 3 5 6"),
        ("foo[1-5]", "foo1 foo2 foo3 foo4 foo5"),
        ("foo[0-4]-eth2", "foo0-eth2 foo1-eth2 foo2-eth2 foo3-eth2 foo4-eth2"),
        ("foo1,foo1,foo1", "foo1 foo1 foo1"),
        ("[00-02]", "00 01 02"),
        ("[00-2]", "00 01 02"),
        ("foo[1,1,2,1]", "foo1 foo1 foo2 foo1"),
    ],
)
def test_rfc_29_vectors(text, hosts):
    assert list(Hostlist.parse(text)) == hosts.split()


@pytest.mark.parametrize("text", ["a[", "a]", "a[1-]", "a[2-1]", "a,,b", "a[x]", "a[0-99999999999]"])
def test_bad_hostlists(text):
    with pytest.raises(InputError):
        Hostlist.parse(text)


@given(names, names, st.sets(st.integers(0, 14)))
def test_agrees_with_list(a, b, positions):
    hosts = Hostlist(a)
    assert list(Hostlist.parse(str(hosts))) == a
    assert list(hosts.select(IdSet(positions))) == [host for at, host in enumerate(a) if at in positions]
    assert (hosts == Hostlist(b)) == (a == b)
    assert list(hosts.differences(Hostlist(b))) == [at for at, pair in enumerate(zip(a, b)) if pair[0] != pair[1]]
    assert all(hosts.index(host) == a.index(host) for host in a)
