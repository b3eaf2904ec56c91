import sys
from contextlib import closing

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prof.toy import GOOD, STEPS, episodes

from reflectrl.prof import labels
from reflectrl.prof.data.formats import load_dataset
from reflectrl.prof.ranking import Dominance, data_dominance, dominance, games_ranking, noise_dominance, split_samples
from reflectrl.prof.reward_code import Rejection
from reflectrl.prof.sandbox import Returns, Sandbox
from reflectrl.prof.sandbox_worker import NoisyCopies
from reflectrl.prof.settings import RewardSettings

GENERATOR = np.random.default_rng(0)
DATA = load_dataset(episodes(GENERATOR.uniform(-0.3, 0.5, 30), 0.5, GENERATOR)).transitions
EXPERTS = load_dataset(episodes([1.0, 0.9], 0.0, GENERATOR)).transitions
SETTINGS = RewardSettings.parse(data={}, expert={}, model="none", copies=400)


def program(body):
    return f"import numpy as np\ndef reward(obs, action, next_obs):\n    {body}\n"


@pytest.fixture(scope="module")
def sandbox():
    with closing(Sandbox(split_samples(DATA, EXPERTS, SETTINGS), seconds=1)) as opened:
        yield opened


def test_the_halves_of_the_score_on_fixed_numbers():
    assert data_dominance(np.array([10.0, 20.0]), np.array([9, 10.05, 11]), delta=0.01) == pytest.approx(2 / 3)
    assert data_dominance(np.array([-10.0]), np.array([-11, -9.95, -9]), delta=0.01) == pytest.approx(2 / 3)
    assert noise_dominance(np.array([1.0, 1.0, 5.0]), np.array([1.0, 0.9, 4.0])) == pytest.approx(2 / 3)


def test_a_zero_reward_scores_one_half(sandbox):
    assert dominance(sandbox.returns(program("return 0.0"), "fitted"), 0.01, np.arange(24)) == Dominance(1.0, 0.0, 0.0)


@given(st.integers(0, 1000), st.sampled_from([2.0**-20, 0.5, 2.0**30]))
def test_the_score_ignores_positive_scaling(seed, scale):
    returns = np.random.default_rng(seed).normal(size=(4, 9))
    assert dominance(Returns(*returns), 0.01, np.arange(9)) == dominance(Returns(*scale * returns), 0.01, np.arange(9))


@pytest.mark.parametrize(("noise", "stillness", "speed"), [("shift", 0, 1), ("independent", 1, 0.5)])
def test_shifted_copies_favour_the_goal_and_independent_noise_favours_stillness(no_child, noise, stillness, speed):
    def cruising(speeds):
        states = np.array(speeds)[:, None] + 0.1 * np.sin(np.arange(201) / 50)
        steps = {"observations": states[:, :-1].ravel(), "next_observations": states[:, 1:].ravel()}
        return load_dataset(steps | {"actions": np.full(200 * len(speeds), 0.5)}).transitions

    def noise_score(body):
        return dominance(scorer.returns(program(body), "fitted"), 0.01, np.arange(8)).noise

    settings = SETTINGS.model_copy(update={"noise": noise})
    scorer = Sandbox(split_samples(cruising(range(10)), cruising([10]), settings), seconds=1)
    assert noise_score("return -abs(next_obs[0] - obs[0])") == stillness
    assert noise_score("return obs[0]") == pytest.approx(speed, abs=0.1)


def test_skipping_the_entries_that_are_not_read_changes_nothing(sandbox):
    by_entry = sandbox.returns(program("return obs[1] * action[0] - next_obs[0] ** 2"), "fitted")
    whole = sandbox.returns(program("return obs[-1] * action.sum() - next_obs[:1].sum() ** 2"), "fitted")
    np.testing.assert_array_equal(by_entry.copies, whole.copies)


def test_returns_are_the_sums_of_each_episode(sandbox):
    fitted = split_samples(DATA, EXPERTS, SETTINGS)["fitted"].data
    expected = -np.abs(fitted.next_observations[:, 0]).reshape(-1, STEPS).sum(axis=1)
    np.testing.assert_allclose(sandbox.returns(GOOD, "fitted").data, expected)


def test_what_is_kept_aside_is_never_fitted_or_tuned_on():
    samples = split_samples(DATA, EXPERTS, SETTINGS)
    for part in ("data", "experts"):
        fitted, tuning, heldout = (set(getattr(sample, part).observations[:, 1]) for sample in samples.values())
        assert tuning <= fitted and heldout and not heldout & fitted
    assert len({sample.seed for sample in samples.values()}) == 3


def test_gaming_is_a_fall_beyond_chance():
    perfect = Dominance(1.0, 1.0, 0.5)
    assert games_ranking(perfect, Dominance(1.0, 0.0, 0.5), episodes=5, copies=100)
    assert games_ranking(perfect, Dominance(0.6, 1.0, 0.5), episodes=100, copies=100)
    assert not games_ranking(perfect, Dominance(0.6, 1.0, 0.5), episodes=5, copies=100)


@pytest.mark.parametrize("cache_bytes", [0, 10**6])
def test_noisy_copies_chain_keep_their_last_step_and_repeat(cache_bytes):
    states = np.arange(12.0).reshape(2, 6)
    episode = states[:, :-1], np.ones((1, 5)), states[:, 1:]
    noisy = NoisyCopies(episode, (np.array([0.5, 0.0]), np.array([2.0])), 1000, [1], cache_bytes)

    def collect():
        parts = [[part.reshape(len(part), 5, count).copy() for part in batch] for count, batch in noisy.batches(1500)]
        return [np.concatenate(each, axis=2) for each in zip(*parts, strict=True)]

    obs, action, next_obs = collect()
    assert obs.shape == (2, 5, 1000) and len(set(obs[0, 0])) == 1000
    np.testing.assert_array_equal(obs[:, 1:], next_obs[:, :-1])
    np.testing.assert_allclose([*obs[:, 2].std(axis=1), action[0, 2].std()], [0.5, 0, 2], rtol=0.1)
    assert (action[:, -1] == 1).all() and (next_obs[:, -1] == states[:, -1:]).all()
    np.testing.assert_array_equal(collect()[0], obs)


def test_a_shifted_copy_has_one_offset_towards_the_logs_and_stays_in_their_range():
    states = np.arange(12.0).reshape(2, 6)
    episode, logs = (states[:, :-1], np.ones((1, 5)), states[:, 1:]), np.array([[5, 0, 0], [-99, 0, -1], [99, 99, 1]])
    noisy = NoisyCopies(episode, (np.array([0.5, 0.0]), np.array([2.0])), 1000, [1], 0, logs)
    ((_, batch),) = noisy.batches(5000)
    obs, action, next_obs = (part.reshape(len(part), 5, 1000) for part in batch)
    offsets = obs[0, 0]
    np.testing.assert_allclose([offsets.mean(), offsets.std()], [5 - 2, 0.5], rtol=0.1)
    np.testing.assert_allclose(next_obs[0], states[0, 1:, None] + offsets)
    assert (obs[1] == states[1, :-1, None]).all() and (action.min(), action.max()) == (-1, 1)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("return np.log(obs[0])", "NaN for a transition of the data"),
        ("return np.sqrt(1e-6 - abs(next_obs[0] - obs[0] - 0.3 * action[0]))", "NaN for a noisy copy"),
        ("return 1 / (obs[0] - obs[0])", "inf for a transition"),
        ("return 3.0", "same for every transition"),
        ("action *= 2\n    return action[0]", "read-only"),
        ("return obs[0] + min(1, 9 ** 9 ** 9)", "bits"),
        ("return obs[0] + sum(1 for _ in range(50_000))", "limit of 1 seconds"),
    ],
)
def test_a_program_that_fails_when_run_is_rejected_and_the_next_one_works(sandbox, body, reason):
    with pytest.raises(Rejection, match=reason):
        sandbox.returns(program(body), "fitted", verify=True)
    assert len(sandbox.returns(GOOD, "fitted").copies) == 400


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux enforces the limit.")
def test_the_memory_limit_stops_a_huge_array(sandbox):
    with pytest.raises(Rejection, match="MemoryError"):
        sandbox.returns(program("return obs[0] + len(np.ones((999, 999))[[0] * 999_999])"), "fitted", verify=True)


def test_the_child_gets_no_keys_and_is_not_left_behind(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "made-up-for-this-test")
    with closing(Sandbox(split_samples(DATA, EXPERTS, SETTINGS), seconds=5)) as opened:
        opened.returns(GOOD, "fitted", verify=True)
        child = psutil.Process(opened.process.pid)
        assert "PYTHONPATH" in child.environ() and "MY_API_KEY" not in child.environ()
    assert not child.is_running()


def test_rescaling_pays_for_lasting_unless_ending_is_success():
    values = np.array([-3.0, -1.0, 5.0])
    assert labels.Scaling.fit(values, success=False).apply(values).tolist() == [0, 0.5, 2]
    assert labels.Scaling.fit(values, success=True).apply(values).tolist() == [-2, -1.5, 0]


def test_ending_is_success_where_the_expert_ends_early():
    def ending_at(steps):
        arrays = {key: value[:steps] for key, value in DATA.arrays().items()}
        return load_dataset(arrays | {"terminals": np.arange(steps) == steps - 1}).transitions

    assert labels.ends_in_success(DATA, ending_at(5))
    assert not labels.ends_in_success(ending_at(5), ending_at(9))
    assert not labels.ends_in_success(DATA, EXPERTS)


def test_nearness_counts_length_for_or_against_an_episode():
    def at(*positions):
        arrays = {"observations": positions, "next_observations": positions, "actions": np.zeros(len(positions))}
        return load_dataset(arrays | {"timeouts": np.append(np.diff(positions) != 0, True)}).transitions

    data, expert = at(0.0, 1.0, 1.0, 1.0, 2.0), at(0.0)
    np.testing.assert_allclose(labels.nearness(data, expert, False), [1, 3 / np.e, np.e**-2])
    np.testing.assert_allclose(labels.nearness(data, expert, True), [0, 3 / np.e - 3, np.e**-2 - 1])


def test_seabo_on_fixed_numbers():
    def steps(observations):
        arrays = {"actions": np.zeros((len(observations), 2)), "next_observations": np.zeros(len(observations))}
        return load_dataset(arrays | {"observations": observations}).transitions

    rewards = labels.seabo_rewards(steps([0.0, 4.0, 11.0]), steps([0.0, 10.0]), success=False)
    np.testing.assert_allclose(rewards, np.exp([0, -1, -0.25]))


def test_otr_on_fixed_numbers():
    pytest.importorskip("ot")
    # One expert step takes all the mass, so each step's cost is its cosine distance over the episode's length.
    rewards = labels.transport_rewards(np.array([[2.0, 0], [0, 3], [-1, 0]]), np.array([[1.0, 0]]))
    np.testing.assert_allclose(rewards, 5 * np.exp(-5 * np.array([0, 1, 2]) / 2), rtol=1e-6)
    assert np.ptp(DATA.returns(labels.otr_rewards(DATA, EXPERTS, success=False))) == pytest.approx(1000)
