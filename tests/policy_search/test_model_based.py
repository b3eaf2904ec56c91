import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy.optimize import approx_fprime
from threadpoolctl import threadpool_limits
from toy_tasks import Setpoint, Valley

import reflectrl
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policy_search.numeric.planning import DistillationSet, Transitions, choices, loss, plan
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.spaces import Layout

MIXED = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.MultiBinary(1), spaces.Box(10, 20)])


def form_of(action):
    return choose_form(Layout.of(spaces.Box(-1, 1, (3,)), "observation"), Layout.of(action, "action"), "mlp", 4)


def plans_in(result):
    return len(list(StoredRun(result.folder).entries("networks")))


@pytest.fixture(scope="module")
def valley(tmp_path_factory):
    """One search on a task that needs a network."""
    with threadpool_limits(1):
        return reflectrl.search(Valley(), model="none", workers=1, episodes=600, out=tmp_path_factory.mktemp("valley"))


def test_a_network_replaces_a_stalled_linear_policy(valley):
    assert plans_in(valley) and valley.policy_class == "mlp" and valley.heldout_return > -0.5


@pytest.mark.slow
def test_a_pendulum_is_swung_up_and_balanced(search):
    result = search("Pendulum-v1", episodes=500, heldout_episodes=50)
    assert result.policy_class == "mlp" and result.heldout_return > -300  # linear policies: below -700


@pytest.mark.parametrize("units", [{"unit": 1e-6, "force": 1e4}, {"unit": 1e3, "centre": 1e9, "force": 1e-3}])
@pytest.mark.slow
def test_the_units_of_a_task_do_not_matter(search, units):
    assert search(Valley(**units), episodes=600).heldout_return > -0.5  # the best linear policy: -1


@pytest.mark.slow
def test_the_number_of_threads_does_not_matter(search, valley):
    with threadpool_limits(2):
        assert search(Valley(), episodes=600).summary == valley.summary


@pytest.mark.slow
def test_a_linear_policy_that_is_good_enough_is_kept(search):
    result = search(Setpoint())
    assert plans_in(result) and result.policy_class == "linear"


@pytest.mark.slow
def test_a_fixed_linear_class_is_not_planned_for(search):
    result = search(Valley(), episodes=600, policy="linear")
    assert plans_in(result) == 0 and result.policy_class == "linear" and result.heldout_return < -0.9


class Bandit(gym.Env):
    """One step, one state."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), MIXED

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32), {}

    def step(self, action):
        return np.zeros(2, np.float32), action[0] - abs(float(action[2][0]) - 12), True, False, {}


class Unpaid(Setpoint):
    def step(self, action):
        return self.observe(), 0.0, False, True, {}


class Brittle(Setpoint):
    def step(self, action):
        if abs(action[0]) > 0.6:
            raise FloatingPointError("diverged")
        return super().step(action)


@pytest.mark.parametrize(("task", "good"), [(Bandit, 0.5), (Unpaid, 0), (Brittle, -2)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.slow
def test_a_task_that_gives_nothing_to_plan_on_is_searched_all_the_same(search, task, good):
    result = search(task(), episodes=600)
    assert plans_in(result) and result.search_return >= good


def test_a_plan_pays_now_for_a_prize_far_off():
    # On a line, going right costs more than going left, and only its right end pays.
    random = np.random.default_rng(0)
    states, actions = random.uniform(-2, 2, (1500, 1)), random.choice([-1.0, 1.0], (1500, 1))
    ends = (states + 0.1 * actions > 2).ravel()
    steps = Transitions(states, 0.1 * actions, actions, 200 * ends - 1 - actions[:, 0], states[:, 0] < -1.5, ends)
    examples = plan(steps, np.array([[-1.0], [1.0]]), 200, random)
    assert examples.weights @ examples.actions[:, 0] > 0.99


def test_each_choice_is_the_output_that_gives_another_action():
    form = form_of(MIXED)
    outputs = choices(form.action) * [1, 1, 1, 1, 5] + [0, 0, 0, 0, 15]
    params = np.zeros((len(outputs), form.size))
    form.layers(params).bias[:] = outputs
    actions = {tuple(Policy(form, each).step({}, np.zeros(3))) for each in params}
    assert actions == {(a, b, c) for a in (-1, 0, 1) for b in (0, 1) for c in (10, 15, 20)}


@pytest.mark.parametrize("seed", range(5))
def test_the_gradient_is_the_losses(seed):
    random, form = np.random.default_rng(seed), form_of(MIXED)
    examples = DistillationSet(random.normal(size=(20, 3)), random.choice(choices(form.action), 20), random.random(20))
    params = random.normal(size=form.size)
    estimate = approx_fprime(params, lambda each: loss(each, form, examples)[0])
    assert loss(params, form, examples)[1] == pytest.approx(estimate, abs=1e-3)


def test_a_search_that_stops_in_the_middle_of_planning_keeps_its_network(search, valley):
    whole = StoredRun(valley.folder)
    first = next(each["data"] for each in whole.entries("iteration") if each["data"]["proposer"] == "planner")
    assert search(Valley(), episodes=600, iterations=first["iteration"]).found_by == "planner"
