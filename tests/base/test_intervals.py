from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.stats import binomtest

from reflectrl.base.statistics import wilson_interval


@given(st.integers(1, 2000), st.floats(0, 1))
def test_wilsons_interval_is_scipys(total, share):
    count = round(share * total)
    low, high = wilson_interval(count, total)
    assert (low, high) == approx(binomtest(count, total).proportion_ci(method="wilson"))
    assert 0 <= low <= count / total <= high <= 1
