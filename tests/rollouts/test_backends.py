"""What every back end promises."""

import numpy as np
import pytest

CASES = pytest.mark.parametrize(
    ("name", "workers", "backend"),
    [
        ("CartPole", 2, "compiled"),
        ("Reacher", 2, "mujoco"),
        ("Blackjack-v1", 2, "workers"),
        ("Blackjack-v1", 1, "gymnasium"),
    ],
)


@pytest.mark.slow
@CASES
def test_each_policy_may_have_its_own_seeds_and_a_call_may_be_empty(open_task, name, workers, backend):
    if backend == "mujoco":
        pytest.importorskip("mujoco")
    under_test = open_task(name, max_steps=20, workers=workers)
    assert under_test.backend.name == backend
    policies, seeds = under_test.random_policies(), np.array([[1, 2, 3], [3, 2, 1], [7, 7, 8], [2**62, 0, 5]])
    alone = [under_test.plain.evaluate([policy], row, True)[0] for policy, row in zip(policies, seeds, strict=True)]
    under_test.assert_same(under_test.backend.evaluate(policies, seeds, record=True), alone, 1e-9)
    assert under_test.backend.evaluate([], [0]) == []
    assert [episodes.returns.size for episodes in under_test.backend.evaluate(policies, [])] == [0] * 4
