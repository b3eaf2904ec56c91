import numpy as np
import pytest
from scipy import stats

from reflectrl.base.statistics import mean_interval, upper_bound
from reflectrl.evaluation.scorer import Played, Scorecard

DRAWS = {
    "normal": (lambda random, size: random.normal(size=size), 0),
    "skewed": (lambda random, size: -random.exponential(size=size), -1),
    "won or lost": (lambda random, size: 1.0 * (random.random(size) < 0.7), 0.7),
}


@pytest.mark.parametrize("seeds", [2, 3, 5, 9, 100])
@pytest.mark.parametrize("kind", DRAWS)
def test_an_interval_holds_the_true_mean_about_as_often_as_it_says(kind, seeds):
    draw, truth = DRAWS[kind]
    intervals = [mean_interval(row)[1] for row in draw(np.random.default_rng(0), (1000, seeds))]
    assert np.mean([low <= truth <= high for low, high in filter(None, intervals)]) >= 0.93


def test_one_disaster_widens_the_interval_on_both_sides():
    assert mean_interval([-1000.0] + [0.0] * 99)[1] == pytest.approx([-29.84, 9.84], abs=0.01)


def test_seeds_are_the_unit_and_copies_count_once():
    row = np.arange(12.0) ** 2
    student = pytest.approx(stats.ttest_1samp(row, 0).confidence_interval())
    assert Scorecard(range(12), {name: Played(row.tolist()) for name in "abc"}).figures()["ci"] == student
    assert mean_interval(np.tile(row, 5), distinct=12)[1] == student


@pytest.mark.parametrize(("count", "total"), [(0, 300), (7, 300), (3, 3)])
def test_the_upper_bound_is_the_exact_binomial_one(count, total):
    exact = stats.binomtest(count, total, alternative="less").proportion_ci().high
    assert upper_bound(count / total, total) == pytest.approx(exact)
