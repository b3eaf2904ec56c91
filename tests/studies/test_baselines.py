import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from reflectrl.base.errors import InputError
from reflectrl.jobs import resume, start
from reflectrl.studies.report import report
from reflectrl.studies.study import study

pytest.importorskip("sb3_contrib")
NET = {"policy_kwargs": {"net_arch": [32]}}
ON_POLICY = NET | {"n_steps": 32, "learning_rate": 0.03}
OFF_POLICY = NET | {"learning_starts": 60, "batch_size": 32, "buffer_size": 1000, "learning_rate": 0.01}


class Echo(gym.Env):
    """One step, which pays for repeating the observation. Both spaces start at 5."""

    observation_space = spaces.Tuple([spaces.Discrete(2, start=5)])
    action_space = spaces.Discrete(2, start=5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sign = int(self.np_random.integers(5, 7))
        return (self.sign,), {}

    def step(self, action):
        assert action in self.action_space
        return (self.sign,), 1 - abs(np.asarray(action).item() - self.sign), True, False, {}


class SmoothEcho(Echo):
    action_space = spaces.Box(4.5, 6.5, (1,))


def train(out, task, method, options, callback=None, **more):
    values = {
        "task": task,
        "method": method,
        "options": options,
        "episodes": 250,
        "max_steps": 1,
        "heldout_episodes": 20,
    }
    return start("baseline", values | more, out, callback)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "task", "options"),
    [
        ("ppo", Echo, ON_POLICY | {"batch_size": 32}),
        ("trpo", Echo, ON_POLICY | {"batch_size": 32, "target_kl": 0.05}),
        ("a2c", Echo, ON_POLICY | {"n_steps": 8, "learning_rate": 0.005, "normalize_advantage": True}),
        ("dqn", Echo, OFF_POLICY),
        ("sac", SmoothEcho, OFF_POLICY | {"ent_coef": 0.01}),
        ("td3", SmoothEcho, OFF_POLICY),
        ("ddpg", SmoothEcho, OFF_POLICY),
    ],
)
@pytest.mark.usefixtures("simulator_in_this_process")
def test_each_baseline_learns_within_its_episodes(out, method, task, options):
    result = train(out, task, method, options)
    assert result.episodes == result.steps == 250
    assert result.heldout_return > 0.8  # any constant action earns 0.5


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_an_interrupted_baseline_ends_where_a_whole_one_does(tmp_path):
    def interrupt(event):
        if event.kind == "iteration" and event.data["iteration"] == 2:
            raise KeyboardInterrupt

    arguments = SmoothEcho, "a2c", ON_POLICY
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path / "cut", *arguments, interrupt, normalize=True)
    assert "Training episodes" in report(tmp_path / "cut").read_text(encoding="utf-8")
    assert (
        resume(tmp_path / "cut", task=SmoothEcho).summary
        == train(tmp_path / "whole", *arguments, normalize=True).summary
    )


@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_baseline_that_never_updated_says_so(out, caplog):
    train(out, Echo, "ppo", {}, episodes=5)
    assert "made no update in its 5 steps" in caplog.text


@pytest.mark.slow
def test_a_study_gives_baselines_the_same_budget(study_file, out, results):
    study(study_file('methods = ["random", "a2c", "sac"]\nepisodes = 50\nmax_steps = 1'), out=out, tasks=[Echo])
    assert [(row["method"], int(row["episodes"]) <= 50) for row in results()] == [("random", True), ("a2c", True)]
    assert 0 <= float(results()[1]["mean_reward"]) <= float(results()[1]["best_reward"])


def test_an_unknown_option_names_the_nearest(study_file):
    with pytest.raises(InputError, match="Did you mean 'n_steps'"):
        study(study_file('tasks = ["Nim"]\nmethods = ["ppo"]\noptions = {nsteps = 8}'), dry_run=True)
