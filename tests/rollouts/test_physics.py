import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

mujoco = pytest.importorskip("mujoco")

TASKS = [
    "InvertedPendulum",
    "InvertedDoublePendulum",
    "Reacher",
    "Swimmer",
    "Hopper",
    "Walker2d",
    "HalfCheetah-v5",
    "Ant-v5",
]
TOLERANCE = 1e-9
SEEDS = st.integers(0, 2**63 - 1)


@pytest.fixture(autouse=True)
def folder_for_mujocos_log(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", TASKS)
def test_random_policies_get_gymnasiums_episodes(open_task, name):
    under_test = open_task(name, max_steps=120)
    assert under_test.backend.name == "mujoco"

    @settings(max_examples=3)
    @given(SEEDS, st.sampled_from([0.02, 0.3, 5]), st.lists(SEEDS, min_size=1, max_size=2))
    def agrees(policy_seed, scale, seeds):
        under_test.assert_agrees(under_test.random_policies(policy_seed, scale), seeds, TOLERANCE)

    agrees()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HalfCheetah-v5", "Ant-v5"])
def test_a_whole_episode_on_the_floor_keeps_every_bit(open_task, name):
    under_test = open_task(name, workers=2)
    results = under_test.assert_agrees(under_test.random_policies(scale=0.01)[1:3], [0])
    assert max(episodes.lengths[0] for episodes in results) == 1000


@pytest.mark.slow
def test_an_episode_may_be_longer_than_the_tape(open_task):
    under_test = open_task("InvertedPendulum", max_steps=1100)
    policies = [under_test.policy([0.3, 6, 0.5, 1, 0]), under_test.policy([0] * 5)]
    balancing, falling = under_test.assert_agrees(policies, [0], TOLERANCE)
    assert balancing.lengths == [1100] and falling.lengths < 100


@pytest.mark.slow
def test_threads_and_batching_change_nothing(open_task):
    one, many = open_task("Hopper", max_steps=25), open_task("Hopper", max_steps=25, workers=2)
    policies, seeds = one.random_policies(), np.arange(70)  # more than start together
    alone = [one.backend.evaluate([policy], seeds, record=True)[0] for policy in policies]
    one.assert_same(many.backend.evaluate(policies, seeds, record=True), alone)


def test_one_worker_is_one_thread(open_task):
    before = psutil.Process().num_threads()
    under_test = open_task("Reacher")
    under_test.backend.evaluate(under_test.random_policies(), range(4))
    assert psutil.Process().num_threads() <= before


@pytest.mark.slow
def test_a_policy_that_is_not_finite_is_passed_on_alone(open_task, tmp_path, capfd):
    under_test = open_task("InvertedPendulum")
    bad, good = under_test.backend.evaluate([under_test.policy([np.nan] * 5), under_test.policy([0] * 5)], [0])
    assert bad.returns == good.returns > 0  # the plain loop gives it the idle action
    assert not capfd.readouterr().out and not list(tmp_path.iterdir())  # MuJoCo would print, and write a log


@pytest.mark.slow
def test_mujocos_profiler_is_switched_on_again(open_task):
    under_test = open_task("Reacher")
    under_test.backend.evaluate(under_test.random_policies(), [0])
    env = under_test.task.make().unwrapped
    mujoco.mj_step(env.model, env.data, 10)
    assert env.data.timer[0].duration > 0


def test_kwargs_take_the_general_path(open_task):
    assert open_task("Hopper-v5", kwargs={"healthy_reward": 2}).backend.name == "gymnasium"
