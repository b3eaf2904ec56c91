import json
import warnings
from contextlib import closing

import gymnasium as gym
import numpy as np
import pytest

import reflectrl
from reflectrl.cli.main import main
from reflectrl.evaluation import stress_wording
from reflectrl.evaluation.robustness import SATURATED, UNSETTLED, USELESS, Loop, sensor_noise, tracking
from reflectrl.evaluation.scorer import Scorer
from reflectrl.evaluation.settings import ProblemSettings
from reflectrl.evaluation.stress import stress_test
from reflectrl.policies.storage import load_controller
from reflectrl.rollouts.episodes import Trajectory
from reflectrl.rollouts.workers import Workers
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.loading import load_task

LAG = [0.2], [1, -0.8, 0]  # the polynomials in z of a lag with a step of delay
PI = """
def act(obs, memory):
    error = obs[1] - obs[0]
    memory["sum"] = memory.get("sum", 0.0) + {ki} * error
    return [{kp} * error + memory["sum"]]
"""


class Linear(gym.Env):
    """A plant b / A(z) with a noisy sensor. It starts at 1, and its set point is 0 and `swing` in turn."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, plant=LAG, bound=np.inf, level=0.0, swing=0.0, rows=10**9):
        (self.gain,), self.poles = plant[0], np.array(plant[1][1:])
        self.action_space = gym.spaces.Box(-bound, bound, (1,), np.float64)
        self.level, self.swing, self.rows = level, swing, rows

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.past, self.steps = np.ones(len(self.poles)), 0
        return np.array([1.0, 0.0]), {}

    def step(self, action):
        if self.steps == self.rows:
            raise IndexError("the weather file has ended")
        self.past = np.append(self.gain * action[0] - self.poles @ self.past, self.past[:-1])
        self.steps += 1
        output, wanted = self.past[-1], self.swing * (self.steps // 40 % 2)
        reading = output + 0.01 * self.np_random.standard_normal()
        return np.array([reading, wanted]), self.level - (output - wanted) ** 2, False, False, {}


@pytest.fixture
def controller(tmp_path):
    def write(kp=1.5, ki=0.3, source=PI):
        (path := tmp_path / f"pi_{kp}_{ki}.py").write_text(source.format(kp=kp, ki=ki))
        return path

    return write


def margins(path, max_steps=120, **plant):
    task = load_task(Linear(**plant), max_steps=max_steps)
    policy = load_controller(path, task.observation, task.action)
    with closing(Workers(task)) as backend:
        return Loop(backend, task, Limits((), task.observation, task.action), policy, [0]).margins()


def stress(path, limit=None, **plant):
    task = load_task(Linear(**plant), max_steps=80, observation_names=("y", "setpoint"), action_names=("u",))
    scorer = Scorer(task, [], Limits(limit or (), task.observation, task.action), ProblemSettings(task="unused"))
    return stress_test(scorer, {"": load_controller(path, task.observation, task.action)}, [0])[""]


@pytest.mark.parametrize(
    ("plant", "kp", "ki"),
    [
        (LAG, 1.5, 0.3),
        (([0.05], [1, -1.4, 0.45]), 2.5, 0.2),  # two lags
        (([0.1], [1, -1, 0, 0]), 2, 0.05),  # an integrator with dead time
        (([0.2], [1, -1.1, 0]), 1.6, 0.05),  # unstable, so that it needs some gain too
    ],
)
def test_margins_agree_with_python_controls_and_are_never_wider(controller, plant, kp, ki):
    control = pytest.importorskip("control")
    with warnings.catch_warnings(action="ignore"):
        open_loop = control.tf(*plant, 1) * control.tf([kp + ki, -kp], [1, -1], 1)
        gains, phases, _, _, crossovers, _ = control.stability_margins(open_loop, returnall=True)
    low, high = max(gains[gains < 1].max(initial=0), 0.25), gains[gains > 1].min()
    delay = int(min(np.radians(phases) / crossovers))
    found = margins(controller(kp, ki), plant=plant)
    assert low <= found["gain_margin"][0] <= 1.4 * low
    assert 0.85 * high <= found["gain_margin"][1] <= high
    assert delay - 1 <= found["delay_margin"] <= delay
    assert found["stability_shown"]


def test_neither_the_rewards_sign_nor_saturation_widens_a_margin(controller):
    plain = margins(controller(), swing=2)
    assert margins(controller(), swing=2, level=100)["gain_margin"] == plain["gain_margin"]
    clipped = margins(controller(), swing=2, bound=4)
    assert 2.3 < clipped["gain_margin"][1] < 2.8  # the linear loop's is 2.8, and its delay margin 3.2
    assert clipped["delay_margin"] <= 3


def test_a_loop_that_is_already_poor_has_no_margins(controller):
    assert margins(controller(-0.1, 0))["breaks"]["undisturbed"] == USELESS
    # This one is unstable, but diverges so slowly that it earns far more than doing nothing.
    slow = margins(controller(0.48, 0), plant=([0.2], [1, -1.1, 0]), max_steps=60)
    assert (slow["gain_margin"], slow["delay_margin"], slow["breaks"]["undisturbed"]) == ([1, 1], 0, UNSETTLED)
    assert "no margins" in stress_wording.describe_margins(slow)


def test_a_relay_gets_no_credit_for_gain_that_its_bounds_swallow(controller):
    found = margins(controller(1e6, 0), plant=([0.1], [1, -1.05]), bound=1)
    assert (found["gain_margin"][1], found["breaks"]["high"], found["stability_shown"]) == (1, SATURATED, False)


def test_the_cases_show_a_missing_integrator_windup_and_broken_limits(controller):
    with_integrator, without = (stress(controller(1.5, ki), "t < 20 or abs(y) < 0.3", bound=5) for ki in (0.3, 0))
    assert with_integrator["tracking"]["y"]["offset_under_load"] < 0.01
    assert without["tracking"]["y"]["offset_under_load"] == pytest.approx(1 / (1 + 1.5), abs=0.01)
    assert without["cases"]["+10% offset on u"]["breaks"] == "does not recover"
    assert with_integrator["cases"]["+10% offset on u"]["breaks"] is None
    assert with_integrator["cases"]["one wild reading of y"]["breaks"]
    assert [case["kind"] for case in without["cases"].values()] == [
        *("undisturbed", "gain", "gain", "delay", "offset", "offset", "noise", "stuck", "wild", "outage", "long")
    ]
    assert "The limits do not hold with +10% offset on u, -10% offset on u" in stress_wording.verdict(without)
    json.dumps(without, allow_nan=False)


def test_the_long_case_blames_the_controller_only_for_its_own_faults(controller):
    assert "ends its episodes itself" in stress(controller(), rows=200)["untested"][0]
    drifting = PI.replace("return [", 'memory["t"] = memory.get("t", 0) + 1\n    return [1.02 ** memory["t"] / 99 + ')
    assert stress(controller(source=drifting), bound=5)["cases"]["10 times the horizon"]["breaks"] == "drifts away"


def test_tracking_and_noise_of_known_signals():
    wanted = np.repeat([0.0, 2.0], 20)
    reading = np.concatenate([np.zeros(20), [0, 1, 2.5, 2.2], np.full(16, 2.04)])
    path = Trajectory(np.column_stack([reading, wanted]), np.zeros((39, 1)), np.zeros(39), False)
    expected = {"offset": 0.02, "overshoot": 0.25, "settling_steps": 4, "set_point_steps": 1}
    assert tracking([path], 1, 0, 0.0) == pytest.approx(expected)
    wave = np.sin(np.arange(4000) / 30) + np.random.default_rng(0).normal(0, 0.05, 4000)
    assert sensor_noise([Trajectory(wave[:, None], wave, wave, False)]) == pytest.approx(0.05, rel=0.1)


def test_discrete_commands_are_refused_before_anything_is_played(controller):
    with pytest.raises(reflectrl.InputError, match="continuous commands"):
        reflectrl.evaluate(
            controller(source="def act(obs, memory): return 0"), task=gym.make("CartPole-v1"), stress=True
        )


def test_a_ci_job_fails_unless_the_limits_are_shown_to_hold():
    def reason(count=0, margin=1.0, **rates):
        cases = {kind: {"kind": kind, "violation_rate": rate} for kind, rate in rates.items()}
        tally = {"count": count, "episodes": 9, "margins": {"y < 1": margin}}
        return stress_wording.unkept_limits({"violations": tally, "stress": {"cases": cases}})

    assert reason(delay=0.0, outage=1.0, stuck=1.0) is None
    assert reason(delay=0.5) == "The limits do not hold with delay."
    assert "in 2 of 9" in reason(count=2)
    assert "never applied" in reason(margin=None)
    assert "no limits" in stress_wording.unkept_limits({"violations": None})


@pytest.mark.slow
def test_a_search_tests_its_result_and_start_once_and_reports_it(controller, tmp_path):
    options = {"model": "none", "max_steps": 30, "margins": "off", "tune_only": True, "start": controller()}
    result = reflectrl.search(Linear(bound=5), **options, heldout_episodes=100, out=tmp_path / "run")
    found = result.summary["stress"]
    assert found["seeds"] == 1 and result.summary["episodes"] < found["episodes"] < 60  # none is charged
    assert found["cases"].keys() == found["start"]["cases"].keys()
    assert "Stress test" in reflectrl.report(result.folder).read_text(encoding="utf-8")
    (result.folder / "summary.json").unlink()
    events = []
    assert reflectrl.resume(result.folder, task=Linear(bound=5), callback=events.append).summary["stress"] == found
    assert [event.replayed for event in events if event.kind == "stress"] == [True, True]


def test_the_commands_take_stress_and_fail_on_limits(controller, monkeypatch, capsys):
    monkeypatch.setitem(gym.registry, "Linear-v0", gym.envs.registration.EnvSpec("Linear-v0", Linear))
    monkeypatch.setattr("reflectrl.tasks.loading.is_built_in", lambda source: True)
    monkeypatch.setattr("reflectrl.evaluation.stress.WILD_READING", -30000.0)  # the fail-safe would catch a fault code
    flags = ["--task", "Linear-v0", "--max-steps", "20", "--episodes", "1", "--stress", "--limit", "action < 50"]
    with pytest.raises(SystemExit, match="1"):  # a wild reading makes the command huge
        main(
            [
                "eval",
                str(controller(source=PI.replace("[{kp}", "[1e9 * (obs[0] < -5) + {kp}"))),
                *flags,
                "--fail-on-limits",
            ]
        )
    assert "Error: The limits do not hold with one wild reading" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="0"):
        main(["compare", str(controller()), str(controller(1.0)), *flags])
    assert "Stress test of B: The loop" in capsys.readouterr().out
