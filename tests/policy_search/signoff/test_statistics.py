import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from reflectrl.policy_search.signoff.statistics import mean_over_scenarios, mean_return, upper_bound


@given(st.lists(st.floats(-1e6, 0), min_size=2, max_size=30))
def test_an_interval_stays_within_the_returns(returns):
    mean, (low, high) = mean_return(np.array([returns]))
    assert min(returns) <= low <= high <= max(returns)
    assert low - 1e-6 <= mean <= high + 1e-6


def test_seeds_are_the_unit_and_a_lost_episode_leaves_each_scenario_its_weight():
    row = np.array([1.0, 2, 4, 9])
    assert mean_over_scenarios(np.array([row] * 3))[1] == pytest.approx(stats.ttest_1samp(row, 0).confidence_interval())
    assert mean_over_scenarios(np.array([[0, 0, 0], [10, np.nan, np.nan]]))[0] == 5


@pytest.mark.parametrize(("count", "total"), [(0, 300), (7, 300), (3, 3)])
def test_the_upper_bound_is_the_exact_binomial_one(count, total):
    exact = stats.binomtest(count, total, alternative="less").proportion_ci().high
    assert upper_bound(count / total, total) == pytest.approx(exact)
