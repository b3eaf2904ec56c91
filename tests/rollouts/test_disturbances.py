import gymnasium as gym
import numpy as np
import pytest

from reflectrl.base.errors import InputError
from reflectrl.rollouts.rig import Rig
from reflectrl.tasks.simulator.stepping import Disturbance, DisturbedLoop, Fault
from reflectrl.tasks.spaces import Layout

VALVE = Layout.of(gym.spaces.Box(0, 100, (1,), np.float64), "action")
MIXED = [
    None,
    Disturbance(gain=1.5, usual=0.25),
    Disturbance(delay=3),
    Disturbance(gain=0.5, delay=1, offset=0.3, offset_from=4, offset_until=9),
    Disturbance(),
]


def applied(disturbance, sent, action=VALVE):
    loop = DisturbedLoop(disturbance, action, 0)
    return np.ravel([loop.applied(step, np.atleast_1d(each)) for step, each in enumerate(sent)]).tolist()


@pytest.mark.parametrize(
    ("disturbance", "received"),
    [
        (Disturbance(gain=2, usual=40), [60, 20, 100, 0]),
        (Disturbance(delay=2), [50, 50, 50, 30]),
        (Disturbance(offset=(15,), offset_from=1, offset_until=3), [50, 45, 100, 10]),
        (Disturbance(actuator=Fault(0, 1, 3)), [50, 30, 30, 10]),
        (Disturbance(actuator=Fault(0, 1, 3, 0.0)), [50, 0, 0, 10]),
    ],
)
def test_what_the_plant_receives(disturbance, received):
    assert applied(disturbance, [50, 30, 90, 10]) == received
    assert Disturbance.from_json(disturbance.to_json()) == disturbance


def test_a_switch_is_delayed_but_has_no_gain_or_offset():
    action = Layout.of(gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-9, 9, (1,))]), "action")
    assert applied(Disturbance(gain=2, delay=1, offset=1), [[1, 1], [2, 2], [0, 3]], action) == [1, 3, 1, 3, 2, 5]


def test_a_stuck_sensor_keeps_its_reading_and_the_plants_own_is_untouched():
    loop, true = DisturbedLoop(Disturbance(sensor=Fault(1, 1, 3)), VALVE, 0), np.arange(8.0).reshape(4, 2)
    assert [loop.sensed(step, row).tolist() for step, row in enumerate(true)] == [[0, 1], [2, 3], [4, 3], [6, 7]]
    assert true.ravel().tolist() == list(range(8))


@pytest.mark.parametrize(
    ("name", "backend"), [("Pendulum-v1", "compiled"), pytest.param("Reacher", "mujoco", marks=pytest.mark.slow)]
)
def test_a_fast_back_end_disturbs_as_the_plain_loop_does(open_task, name, backend):
    if backend == "mujoco":
        pytest.importorskip("mujoco")
    under_test, seeds = open_task(name, max_steps=20), [7] * len(MIXED)
    policies, rows = under_test.random_policies(scale=0.3)[1:3], [MIXED, MIXED[::-1]]
    fast = under_test.backend.fast.evaluate(policies, seeds, True, rows)
    assert under_test.backend.name == backend
    under_test.assert_same(fast, under_test.plain.evaluate(policies, seeds, True, rows), 1e-5)
    [undisturbed] = under_test.backend.evaluate(policies[:1], [7])
    assert (fast[0].returns == undisturbed.returns).tolist() == [True, False, False, False, True]
    assert len({path.actions[0].tobytes() for path in fast[0].trajectories}) == 1  # as sent, not as received


def test_a_fault_goes_to_the_general_back_end(open_task):
    under_test = open_task("Pendulum-v1", max_steps=20)
    policies, noisy = under_test.random_policies(scale=0.3)[:1], [None, Disturbance(noise=(0.1, 0.1, 0.1))]
    [routed] = under_test.backend.evaluate(policies, [3, 3], disturbances=noisy)
    assert routed.returns[0] != routed.returns[1]
    assert routed.returns.tolist() == under_test.plain.evaluate(policies, [3, 3], False, noisy)[0].returns.tolist()


def test_a_rig_refuses_to_be_disturbed():
    with pytest.raises(InputError, match="cannot be disturbed"):
        Rig(None, pytest.fail).evaluate([], [0, 1], disturbances=[None, Disturbance(delay=1)])
