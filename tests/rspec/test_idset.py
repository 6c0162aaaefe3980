import pytest
from hypothesis import given
from hypothesis import strategies as st

from rverify import IdSet, InputError

id_sets = st.sets(st.integers(0, 40))


@pytest.mark.parametrize("text", ["1,2,3,5,6,42", "1-3,5-6,42", "[1-3,5-6,42]"])
def test_rfc_22_vectors(text):
    assert list(IdSet.parse(text)) == [1, 2, 3, 5, 6, 42]
    assert str(IdSet.parse(text)) == "1-3,5-6,42"


@pytest.mark.parametrize("text", ["3,1", "1,1", "01", "3-1", "1-", "-1", "a", "1 ,2", "1,,2", "[1", "0-99999999999999"])
def test_what_rfc_22_forbids(text):
    with pytest.raises(InputError, match="bad idset"):
        IdSet.parse(text)


@pytest.mark.parametrize("typed", ["3, 0-1", "0 1 3", [0, 1, 3], ["0-1", 3], "0 \u2013 1,3", "[0-1,3]"])
def test_ids_as_people_type_them(typed):
    assert IdSet.coerce(typed) == IdSet([0, 1, 3])


@given(id_sets, id_sets)
def test_agrees_with_set(a, b):
    x, y = IdSet(a), IdSet(b)
    assert [set(x | y), set(x & y), set(x - y), x <= y, len(x)] == [a | b, a & b, a - b, a <= b, len(a)]
    assert IdSet.parse(str(x)) == IdSet.from_mask(x.mask) == x
    assert list(x.select(y)) == [member for at, member in enumerate(sorted(a)) if at in b]
    assert x.select(x.positions(y)) == x & y


def test_ranges_are_not_expanded():
    assert (IdSet.parse("0-4000000000") - IdSet([7])).spans == ((0, 6), (8, 4_000_000_000))
