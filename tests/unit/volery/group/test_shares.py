import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volery import VoleryError
from volery.group.shares import divide

ORDERS = st.integers(1, 9).flatmap(lambda size: st.permutations(range(size)))


@given(st.integers(0, 50), ORDERS)
def test_even_shares_are_numpys(length, order):
    items = np.arange(length)

    cuts = divide(length, sorted(order), order=order)

    expected = [part.tolist() for part in np.array_split(items, len(order))]
    assert [items[cuts[rank]].tolist() for rank in order] == expected


@given(ORDERS, st.data())
def test_counted_shares_drop_and_repeat_nothing(order, data):
    counts = [data.draw(st.integers(0, 120)) for _ in order]
    items = list(range(sum(counts)))

    cuts = divide(len(items), sorted(order), np.array(counts, np.int8), np.array(order))

    assert [len(items[cuts[rank]]) for rank in order] == counts
    assert [item for rank in order for item in items[cuts[rank]]] == items


@pytest.mark.parametrize(
    ("cut", "cause"),
    [
        ({"counts": [3, 3, 3]}, "add up to 9, but there are 10"),
        ({"counts": [4, 4, 3]}, "add up to 11"),
        ({"counts": [5, 5]}, "2 counts for the 3 ranks"),
        ({"counts": [11, -1, 0]}, "negative"),
        ({"counts": [2.5, 2.5, 5]}, "whole numbers"),
        ({"counts": 10}, "whole numbers"),
        ({"counts": {1: 4, 2: 3, 7: 3}}, "a list of whole numbers"),
        ({"counts": np.array(10)}, "a list of whole numbers"),
        ({"order": {1, 2, 3}}, "once"),
        ({"order": [1, 2, 2]}, "once"),
        ({"order": [0, 1, 2]}, "once"),
        ({"order": [1, 2]}, "once"),
        ({"order": "123"}, "once"),
    ],
)
def test_a_wrong_cut_is_refused(cut, cause):
    with pytest.raises(VoleryError, match=cause):
        divide(10, [1, 2, 3], **cut)
