import numpy as np
import pytest
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import TransformObservation
from prof.toy import GOOD, Point, Script, SteppedPoint, episodes

from reflectrl import InputError, design_reward, resume

torch = pytest.importorskip("torch")
SMALL = {"hidden": 32, "batch_size": 64, "learning_rate": 3e-3, "target_rate": 0.1, "discount": 0.9, "device": "cpu"}
# Standing still returns -40, and the best policy about -6. TD3+BC stays near the logged actions by design.

pytestmark = pytest.mark.usefixtures("one_thread", "no_child")


@pytest.fixture
def aimless(logs):
    """Logs in which the mean action is zero, so that only the reward can teach a direction."""
    generator = np.random.default_rng(0)
    return logs | SMALL | {"data": episodes(np.zeros(100), 0.8, generator), "heldout_episodes": 10, "rounds": 0}


def test_the_formulas_on_fixed_numbers():
    from reflectrl.prof.learners import advantage_weights, discounted_returns, episode_weights, expectile_loss

    advantages = torch.tensor([-1.0, 0.0, 2.0])
    assert expectile_loss(advantages, 0.7).item() == pytest.approx((0.3 + 0.7 * 4) / 3)
    assert advantage_weights(advantages, 3).tolist() == pytest.approx([np.exp(-3), 1, 100])
    assert episode_weights(np.array([5.0, -1e9, 5.0]), 3) == pytest.approx([1, np.exp(-2), 1])
    assert discounted_returns(np.array([1.0, 0.0, 4.0]), 0.5, 8) == pytest.approx([3, 4, 8])


@pytest.mark.parametrize("seed", range(5))
def test_an_easy_start_does_not_pass_for_good_behaviour(seed):
    from reflectrl.prof.learners import start_adjusted_returns

    generator = np.random.default_rng(seed)
    starts, skill = generator.normal(size=(100, 30)), generator.normal(size=100)
    assert np.corrcoef(start_adjusted_returns(skill + 10 * starts[:, 0], starts[:, :2]), skill)[0, 1] > 0.95
    for unhelpful in (starts, np.ones((100, 2)), np.eye(100)):
        assert start_adjusted_returns(skill, unhelpful) is skill


@pytest.mark.slow
@pytest.mark.parametrize(("method", "learner", "bar"), [("prof", "iql", -20), ("oracle", "td3+bc", -36)])
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_learner_improves_on_aimless_logs(aimless, tmp_path, method, learner, bar):
    options = {"method": method, "model": Script(GOOD), "train": learner, "updates": 600, "env": Point}
    result = design_reward(**aimless, **options, out=tmp_path / "run")
    assert result.heldout_return > result.heldout_ci[0] > bar
    assert result.policy.act([2.0, 0.0])[0] < 0 < result.policy.act([-2.0, 0.0])[0]


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_iql_learns_from_its_advantages_alone_and_at_any_level_of_reward(aimless, tmp_path):
    aimless["data"]["rewards"] += 1000
    options = {"method": "oracle", "train": "iql", "focus": 0, "updates": 600, "env": Point}
    assert design_reward(**aimless, **options, out=tmp_path / "run").heldout_return > -20


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["iql", "td3+bc"])
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_learner_keeps_up_with_cloning_the_best_episodes(logs, tmp_path, learner):
    options = logs | SMALL | {"method": "oracle", "updates": 1000, "env": Point, "heldout_episodes": 10}
    cloned = design_reward(**options, train="bc", out=tmp_path / "bc").heldout_return
    assert design_reward(**options, train=learner, out=tmp_path / "run").heldout_return > cloned - 1


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_iql_learns_discrete_actions_with_an_offset(aimless, tmp_path):
    aimless["data"]["actions"] = np.rint(aimless["data"]["actions"])
    result = design_reward(**aimless, method="oracle", train="iql", updates=500, env=SteppedPoint, out=tmp_path / "a")
    assert result.heldout_return > -15 and result.policy.act([2.0, 0.0]) == -1
    with pytest.raises(InputError, match="needs continuous actions"):
        design_reward(**aimless, method="oracle", train="td3+bc", out=tmp_path / "b")


@pytest.mark.slow
def test_cloning_the_best_tenth_beats_cloning_all(logs, tmp_path):
    options = logs | SMALL | {"updates": 200, "env": Point, "heldout_episodes": 10}
    everything = design_reward(**options, method="bc", out=tmp_path / "all")
    best = design_reward(**options, method="seabo", train="bc", out=tmp_path / "seabo")
    assert best.heldout_return > -15 and best.heldout_return > everything.heldout_return + 5


@pytest.mark.slow
def test_the_stored_policy_acts_in_the_data_s_own_units(tmp_path):
    observations = np.random.default_rng(0).normal(500, 20, (1000, 1))
    data = {"observations": observations, "actions": observations / 10 - 7, "timeouts": np.arange(1000) % 10 == 9}
    result = design_reward(data, **SMALL, method="bc", updates=400, out=tmp_path / "run")
    assert result.policy.act([520.0])[0] == pytest.approx(45, abs=0.1)


@pytest.mark.parametrize("learner", ["iql", "td3+bc"])
def test_interrupted_training_ends_with_the_same_weights(logs, tmp_path, monkeypatch, learner):
    monkeypatch.setattr("reflectrl.prof.learners.CHECKPOINT_UPDATES", 10)
    options = logs | SMALL | {"method": "oracle", "train": learner, "updates": 50}

    def interrupt(event):
        if event.kind == "progress" and event.data["done"] == 50:
            raise KeyboardInterrupt

    whole = design_reward(**options, out=tmp_path / "whole")
    with pytest.raises(KeyboardInterrupt):
        design_reward(**options, out=tmp_path / "cut", callback=interrupt)
    np.testing.assert_array_equal(resume(tmp_path / "cut").policy.params, whole.policy.params)
    assert [path.name for path in (tmp_path / "cut/checkpoints").iterdir()] == ["50.safetensors"]


def test_training_starts_again_if_the_checkpoint_has_another_shape(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("reflectrl.prof.learners.CHECKPOINT_UPDATES", 2)
    steps = np.arange(40)
    data = {"observations": np.sin(steps), "actions": steps % 2 * 3, "timeouts": steps % 10 == 9}
    whole = design_reward(data, **SMALL, method="bc", updates=4, out=tmp_path / "whole")
    with monkeypatch.context() as earlier:  # the first release took choices with gaps for a continuous action
        earlier.setattr("reflectrl.prof.offline.MAX_CHOICE_SPAN", 0)
        design_reward(data, **SMALL, method="bc", updates=4, out=tmp_path / "old")
    for name in ("summary.json", "policy.json"):
        (tmp_path / "old" / name).unlink()
    np.testing.assert_array_equal(resume(tmp_path / "old", data=data).policy.params, whole.policy.params)
    assert "training starts again" in caplog.text


def test_a_policy_gives_only_the_choices_that_were_logged(tmp_path, caplog):
    speeds = np.random.default_rng(0).uniform(-1, 1, 400)
    gears = np.select([speeds < -0.3, speeds < 0.3], [0, 2], 3)
    data = {"observations": speeds, "actions": gears, "timeouts": np.arange(400) % 20 == 19}
    policy = design_reward(data, **SMALL, method="bc", updates=200, out=tmp_path / "a").policy
    assert [policy.act([speed]) for speed in (-1e6, -0.7, 0, 0.7)] == [0, 0, 2, 3]
    untrained = design_reward(data, **SMALL, method="bc", updates=1, out=tmp_path / "b").policy
    assert 1 not in {untrained.act([speed]) for speed in np.linspace(-100, 100, 201)}
    design_reward(data | {"actions": gears * 1000}, **SMALL, method="bc", updates=1, out=tmp_path / "c")
    assert "taken as continuous" in caplog.text


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_dict_s_entries_are_matched_by_key(tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    entry = Box(-99, 99, (1,), np.float64)

    def keyed(first, second):
        space = Dict([(first, entry), (second, entry)])
        return TransformObservation(Point(), lambda obs: {first: obs[:1], second: obs[1:]}, space)

    generator, buffers = np.random.default_rng(0), []
    for _ in range(10):
        steps = episodes([1.0], 0.1, generator)
        seen = np.vstack([steps["observations"], steps["next_observations"][-1]])
        ends = {"terminations": steps["terminals"], "truncations": steps["timeouts"], "infos": {}}
        seen = {"position": seen[:, :1], "noise": seen[:, 1:]}
        buffers.append(minari.data_collector.EpisodeBuffer(None, None, None, seen, steps["actions"], [0] * 20, **ends))
    space = keyed("position", "noise").observation_space
    minari.create_dataset_from_buffers("point-v0", buffers, observation_space=space, action_space=entry)
    options = SMALL | {"data": "minari:point-v0", "method": "bc", "updates": 200, "heldout_episodes": 10}
    assert design_reward(**options, env=keyed("position", "noise"), out=tmp_path / "a").heldout_return > -10
    with pytest.raises(InputError, match="holds noise, position, but the environment's holds place, noise"):
        design_reward(**options, env=keyed("place", "noise"), out=tmp_path / "b")


@pytest.mark.slow
def test_episodes_in_which_the_simulator_fails_are_counted_beside_the_score(logs, tmp_path, caplog):
    class Brittle(Point):
        def reset(self, *, seed=None, options=None):
            if seed % 10 == 7:
                raise ArithmeticError("no convergence")
            return super().reset(seed=seed)

    options = logs | SMALL | {"method": "bc", "updates": 1, "env": Brittle(), "heldout_episodes": 20}
    result = design_reward(**options, out=tmp_path / "run")
    assert result.heldout_return < 0 and [seed % 10 for seed in result.heldout_failures["seeds"]] == [7, 7]
    assert "failed in 2 of 20 episodes" in caplog.text
    assert result.heldout_return < design_reward(**options | {"env": Point()}, out=tmp_path / "whole").heldout_return
