import pytest
from hypothesis import given
from hypothesis import strategies as st

from controlplane.manager.arrays import parse_array
from controlplane_schemas.limits import MAX_ARRAY_SIZE


@pytest.mark.parametrize(
    ("text", "indexes", "cap"),
    [
        (None, [0], None),
        ("7", [7], None),
        ("1-3%2", [1, 2, 3], 2),
        ("0-7:3", [0, 3, 6], None),
        ("9, 1-2 ,5 % 4", [1, 2, 5, 9], 4),
        ("1-3,2-4,4", [1, 2, 3, 4], None),
    ],
)
def test_slurms_forms_are_understood(text, indexes, cap):
    parsed = parse_array(text)
    assert ([parsed[position] for position in range(len(parsed))], parsed.cap) == (indexes, cap)


@pytest.mark.parametrize("text", ["", "a", "-1", "3-1", "1-", "1,", "1-5:0", "1:2", "1%0", "1%", "%2", "1%2%3", "٣"])
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="array"):
        parse_array(text)


def test_the_largest_array_is_allowed_and_one_more_is_refused_with_the_limit():
    assert parse_array(f"1-{MAX_ARRAY_SIZE}").position(MAX_ARRAY_SIZE) == MAX_ARRAY_SIZE - 1
    with pytest.raises(ValueError, match=f"limit is {MAX_ARRAY_SIZE:,}"):
        parse_array(f"0-{MAX_ARRAY_SIZE}")


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20), st.integers(1, 5)), min_size=1, max_size=5))
def test_each_index_has_one_position_in_rising_order(items):
    parsed = parse_array(",".join(f"{first}-{first + span}:{step}" for first, span, step in items))
    expected = sorted({index for first, span, step in items for index in range(first, first + span + 1, step)})
    assert [parsed[position] for position in range(len(parsed))] == expected
    for index in range(85):
        assert parsed.position(index) == (expected.index(index) if index in expected else None)
