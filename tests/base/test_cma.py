import numpy as np
import pytest

from reflectrl.base.cma import CmaEs


@pytest.mark.parametrize("max_full", [1, 2])
def test_cma_finds_a_minimum_and_then_starts_again_with_the_next_seed(max_full):
    seeds = iter(range(100))
    optimiser, nearest = CmaEs(2, 1.0, seeds, population=12, max_full=max_full), np.inf
    for _ in range(200):
        optimiser.tell(np.square(optimiser.ask() - [1, -2]).sum(axis=1))
        nearest = min(nearest, np.abs(optimiser.mean - [1, -2]).max())
    assert nearest < 1e-4 and next(seeds) > 1
