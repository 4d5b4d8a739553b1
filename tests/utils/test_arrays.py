import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from laa3d_devkit.utils.arrays import concatenate_ranges, order_by


@given(st.lists(st.tuples(*[st.integers(-2, 2)] * 3), max_size=200))
def test_order_by_is_a_stable_lexical_sort(rows):
    keys = np.array(rows, float).reshape(-1, 3).T
    assert order_by(list(keys)).tolist() == sorted(range(len(rows)), key=rows.__getitem__)


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(0, 5)), max_size=20))
def test_concatenate_ranges_joins_ranges(pieces):
    starts, lengths = np.array(pieces, int).reshape(-1, 2).T
    assert concatenate_ranges(starts, starts + lengths).tolist() == [i for a, n in pieces for i in range(a, a + n)]
