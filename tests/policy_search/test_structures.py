"""Evidence, designs and growth, on plants small enough that the right answer is known."""

import ast
import math
from dataclasses import replace
from functools import cache
from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from toy_plants import Chain, Pipe, Store, Thermostat, play

from reflectrl.compiler.c import CText
from reflectrl.compiler.clocks import Clocks
from reflectrl.exporting.lowering import lowered
from reflectrl.identification.loops import margins
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policy_search.designs import blocks, probing
from reflectrl.policy_search.designs.cost import named_pairs
from reflectrl.policy_search.designs.evidence import Evidence, find_period
from reflectrl.policy_search.designs.first_designs import plain_designs
from reflectrl.policy_search.designs.growth import Growth
from reflectrl.policy_search.designs.guards import bounds, clamped
from reflectrl.policy_search.designs.model_designs import model_designs
from reflectrl.policy_search.designs.signals import Cycle, Error, Reading
from reflectrl.policy_search.designs.structure import Structure, Term
from reflectrl.policy_search.designs.transcription import as_program
from reflectrl.programs.constants import named_numbers
from reflectrl.rollouts.episodes import Episodes, Trajectory
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.margins import Margins
from reflectrl.tasks.spaces import Layout


@cache
def probed(kind):
    plant, random, pairs = kind(), np.random.default_rng(0), []
    task = load_task(plant, max_steps=plant.STEPS)
    idle = Structure(task.observation, task.action, probing.actuators(task.action))
    for seed, hold in enumerate((8, 5, 3, 2, 1, 1)):
        sizes, salts = (
            np.array([each.reach + 0.49 * bool(each.choices) for each in idle.actuators]),
            random.uniform(1, 1000, 1),
        )
        pairs.append(
            [play(plant, probing.dithered(idle, sign * sizes, hold, salts).policy(), seed) for sign in (1, -1)]
        )
    return Evidence(task, idle.actuators, pairs)


@cache
def designed(kind, required=None, cap=None):
    return [each for each, _ in model_designs(probed(kind), required, cap, np.random.default_rng(0))]


def first_designs(kind):
    return list(islice(plain_designs(probed(kind), np.random.default_rng(0)), 30))


class Flow(Pipe):
    """The pipe with a measured flow in the place of the noise. The heater's effect is inverse to it."""

    def observe(self):
        self.flow = self.flow if self.time % 10 else self.np_random.uniform(0.5, 2)
        return self.setpoint, self.flow, self.outlet

    def advance(self, power):
        return super().advance(power / self.flow)


def blank(observation, action, names=()):
    action = Layout.of(action, "action")
    return Structure(Layout.of(observation, "observation").named(names, "names"), action, probing.actuators(action))


def test_probes_show_the_pair_its_sign_and_its_dead_time_among_distractors():
    evidence = probed(Pipe)
    error, [heater] = Error((2,), reference=0), evidence.actuators
    assert list(evidence.goals) == [error]
    assert [each.index for each in evidence.driven] == [2]
    assert evidence.effect(heater, error) < 0
    assert evidence.lag(heater, error) == Pipe.DELAY
    assert evidence.model.delays == (Pipe.DELAY,) and not evidence.schedules
    assert evidence.model.step_response(40)[-1].item() == pytest.approx(2, rel=0.01)


def test_the_fitted_cost_is_the_plants_reward():
    evidence = probed(Pipe)
    episode = evidence.episodes[0]
    [(words, costs)] = evidence.cost.by_step(episode, evidence.observation, evidence.action).items()
    assert words == "the error of obs[2] from obs[0]" and costs == pytest.approx(-episode.rewards, rel=1e-3)


def test_a_gain_that_varies_with_a_reading_is_found_and_undone():
    evidence = probed(Flow)
    episode = evidence.means[0]
    undone = evidence.plant_gains(episode, evidence.schedules)[:, 0] * episode.observations[:-1, 1]
    assert evidence.schedules and undone == pytest.approx(undone.mean(), rel=0.1)


def test_a_schedule_and_the_inverse_of_backlash_reshape_the_sum_that_other_blocks_see():
    structure = blank(Box(-9, 9, (2,)), Box(-np.inf, np.inf))
    plain = structure.plus(
        {
            Term(ACTUATOR, blocks.Proportional(Reading(0))): 1.0,
            Term(ACTUATOR, blocks.PendingCommands(ACTUATOR, 2)): -0.5,
        }
    )
    schedule = blocks.Schedule(Reading(1), True, 1.0, 3.0, pivot=1.0)
    reshaped = plain.plus({Term(ACTUATOR, schedule): 1.0, Term(ACTUATOR, blocks.Backlash()): 0.25})
    readings = np.array([[1.0, 2], [4, 3], [-2, 50], [5, 1]])
    sums, commands = (np.array([each.act(row)[0] for row in readings]) for each in (plain.policy(), reshaped.policy()))
    scheduled = 1 + (sums - 1) * readings[:, 1].clip(1, 3) / 2
    assert commands == pytest.approx(scheduled + 0.25 * np.where(np.diff(scheduled, prepend=np.inf) > 0, 1, -1))


def test_designs_on_the_model_leave_no_offset_and_have_the_required_margins():
    structures, model = designed(Pipe, Margins()), probed(Pipe).model
    assert {bool(each.observer) for each in structures} == {True, False}
    for structure in structures:
        assert all(play(Pipe(), structure.policy(), seed).rewards[-1] > -0.1 for seed in (10, 11))
        found = margins(replace(model, c=np.eye(3)[:, [2]] @ model.c), structure.linear())
        assert found.low_gain < 1 / 1.5 and found.high_gain > 1.5 and found.delay >= 1


@pytest.mark.slow
def test_a_design_drops_terms_until_it_is_within_the_cap_on_constants():
    assert min(len(named_numbers(each.source)) for each in designed(Pipe, None, 4)) <= 4


def test_a_linear_structures_matrix_commands_what_its_program_does():
    evidence = probed(Pipe)
    loop = next(each for each in designed(Pipe, Margins()) if not each.observer)
    terms = [move.term for move in Growth(evidence, loop, evidence.episodes).linear()]
    terms.append(Term(evidence.actuators[0], blocks.Resonance(Error((2,), reference=0), 9.0, 0.8)))
    for structure in (*designed(Pipe, Margins()), loop.plus(dict.fromkeys(terms, 0.03))):
        episode, matrix = play(Pipe(), structure.policy(), 0), structure.linear()
        state = np.zeros(len(matrix) - 1)
        for seen, command in zip(episode.observations, episode.actions, strict=False):
            wanted, *state = matrix @ np.r_[seen, episode.observations[0], 1, command, state]
            assert np.clip(wanted, 0, 10) == pytest.approx(command[0], abs=0.01)


def test_an_observer_exports_to_c_and_does_not_wind_up():
    policy, memory = next(each for each in designed(Pipe, Margins()) if each.observer).policy(), {}
    assert not Clocks(lowered(policy)).unbounded
    for _ in range(1000):
        policy.step(memory, np.array([400.0, 0, 330]))
    assert min(policy.step(memory, np.array([320.0, 0, 330]))[0] for _ in range(3)) < 10


def test_a_loop_is_written_as_a_gain_and_times_in_seconds():
    structure = replace(blank(Box(-9, 9, (2,)), Box(-9, 9), ["level", "setpoint"]), step_seconds=5.0)
    kinds = blocks.Proportional(ERROR), blocks.Integral(ERROR), blocks.Rate(Reading(0), 1.0)
    structure = structure.plus({Term(ACTUATOR, block): gain for block, gain in zip(kinds, (2, 0.1, -6), strict=True)})
    policy = structure.policy()
    values = {each.name: each.value for each in policy.form.constants}
    assert (values["KP_LEVEL"], values["TI_LEVEL"], values["TD_LEVEL"]) == (2, 100, 15)
    halved = Policy(policy.form, [value / (2 if name == "KP_LEVEL" else 1) for name, value in values.items()])
    assert [*structure.tuned(halved).gains.values()] == pytest.approx([1, 0.05, -3])


def test_probes_show_a_clock_a_stock_and_the_order_of_choices():
    store = probed(Store)
    assert store.clocks == [Reading(2)] and store.cycle(store.episodes) == Cycle(2, 12.0)
    [stock] = probed(Chain).stocks.values()
    assert (stock.added, stock.subtracted) == ((0, 1, 2), ())
    assert stock.target == pytest.approx(3 * Chain.DEMAND, rel=0.2)
    assert probed(Thermostat).actuators[0].choices in [(1, 0, 2), (2, 0, 1)]


def test_a_base_stock_is_also_tried_with_an_end_to_its_orders_if_a_clock_is_observed():
    class Dated(Chain):
        observation_space = Box(-np.inf, np.inf, (4,), np.float64)

        def observe(self):
            return [*self.places, self.time]

    designs = [each.policy() for each in first_designs(Dated) if "threshold" in each.describe()]
    first, last = (designs[0].step({}, np.array([0.0, 0, 0, day]))[0] for day in (0, Dated.STEPS - 1))
    assert first > Chain.DEMAND and last == 0
    assert not any("threshold" in each.describe() for each in first_designs(Chain))


@pytest.mark.parametrize(
    ("names", "units", "pair"),
    [
        (["Ca", "T", "Ca_setpoint"], [], (0, 2)),
        (["speedRef", "torque", "speed"], [], (2, 0)),
        (["last_cmd", "speed", "speed_cmd"], [], (1, 2)),
        (["Füllstand", "Fluss", "Füllstand set point"], [], (0, 2)),
        (["flow", "target", "depth"], ["l/s", "m", "m"], (2, 1)),
    ],
)
def test_names_and_units_pair_signals(names, units, pair):
    layout = Layout.of(Box(-1, 1, (3,)), "observation").named(names, "names")
    assert named_pairs(layout, units) == [Error((pair[0],), reference=pair[1])]


def test_a_period_is_found_under_noise_and_not_in_a_drift():
    random, steps = np.random.default_rng(0), np.arange(120)
    assert (
        find_period([np.sin(2 * math.pi * steps / 17 + each) + random.normal(0, 0.5, 120) for each in range(6)]) == 17
    )
    assert find_period([random.normal(size=120) for _ in range(6)]) is None
    assert find_period([np.exp(-steps / 30.0)] * 6) is None


def test_the_record_of_an_episode_reads_back():
    episode = play(Pipe(), probing.dithered(probed(Pipe).blank(), np.ones(1), 3, [7.0]).policy(), 0)
    [back] = probing.recall(probing.record(Episodes(np.zeros(1), np.zeros(1), [episode])))
    for name in ("observations", "actions", "rewards"):
        assert getattr(back, name) == pytest.approx(getattr(episode, name), rel=1e-6)


@pytest.mark.parametrize("plant", [Pipe(), Store(), Chain(), Thermostat()], ids=lambda each: type(each).__name__)
@pytest.mark.slow
def test_every_design_and_every_move_is_a_program_in_the_subset_that_runs(plant):
    evidence = probed(type(plant))
    structures = first_designs(type(plant))
    growth = Growth(evidence, structures[0], evidence.episodes)
    structures += [growth.after(growth.sized(move, 0.4)[:1]) for move in growth.moves()]
    assert len(structures) > 45
    for structure in structures:
        policy, memory = structure.policy(), {}
        for observation in evidence.episodes[0].observations[:3]:
            assert plant.action_space.contains(policy.form.action.element(policy.step(memory, observation)))
        assert structure.tuned(policy).source == structure.source


READING, ERROR, CYCLE = Reading(0, 0.3), Error((0,), reference=1), Cycle(None, 7.0)
ACTUATOR = probing.actuators(Layout.of(Box(-np.inf, np.inf), "action"))[0]


@pytest.mark.parametrize(
    "block",
    [
        blocks.Proportional(Error((0, 1), (2,), target=2.0, leeway=1.0)),
        blocks.Rate(READING, 0.4),
        blocks.Delayed(READING, 3),
        blocks.Threshold(READING, False, 0.2, 1.0, ERROR),
        blocks.Latch(READING, 0.1, 0.8),
        blocks.Override(Reading(0), False, 0.2, 1.0),
        blocks.PendingCommands(ACTUATOR, 3),
        blocks.CommandAverage(ACTUATOR, 0.3),
        blocks.Wave(CYCLE, 2, 1.0),
        probing.Dither(2, 123.0),
    ],
    ids=lambda block: type(block).__name__,
)
def test_a_block_computes_on_a_record_what_its_text_computes(block):
    structure = blank(Box(-9, 9, (3,)), Box(-np.inf, np.inf)).plus(
        {Term(ACTUATOR, blocks.Proportional(Reading(2))): 1.0}
    )
    policy, memory = structure.plus({Term(ACTUATOR, block): 0.25}).policy(), {}
    observations = np.random.default_rng(0).normal(size=(31, 3))
    actions = np.array([policy.step(memory, each) for each in observations[:-1]])
    expected = observations[:-1, 2] + 0.25 * block.series(Trajectory(observations, actions, np.zeros(30), False))
    assert actions[:, 0] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "source",
    [
        "def act(x, memory): return x[0] - 325",
        '"""Mine."""\nK = 1.0\n\n# P only\ndef act(x, memory):\n\t"""Feed-forward."""\n\treturn K * (x[0] - 325)\n',
    ],
)
def test_a_set_point_gets_a_ceiling_or_a_floor_however_the_program_is_laid_out(source):
    evidence = probed(Pipe)
    policy = program_policy(source, evidence.observation, evidence.action)
    ceiling, floor = (clamped(policy, bound) for bound in bounds(evidence))
    low, high = np.array([326.0, 0, 0]), np.array([334.0, 0, 0])
    assert (ceiling.act(low), ceiling.act(high)) == pytest.approx((1, ceiling.params[-1] - 325))
    assert (floor.act(low), floor.act(high)) == pytest.approx((floor.params[-1] - 325, 9))
    out_of_use = Policy(ceiling.form, ceiling.params + np.eye(ceiling.form.size)[-1] * 3)
    assert clamped(out_of_use, next(bounds(evidence))).describe() == ceiling.describe()


def test_a_structure_keeps_its_tuned_bound_as_it_grows():
    evidence = probed(Pipe)
    structure = replace(evidence.blank(), bounds=(next(bounds(evidence)),))
    tuned = structure.tuned(Policy(structure.policy().form, np.array([0.0, 330.0])))
    grown = tuned.plus({Term(evidence.actuators[0], blocks.Proportional(Reading(0, 325.0))): 1.0}).policy()
    assert grown.act(np.array([334.0, 0, 0])) == pytest.approx(5) and grown.describe().count("def ") == 1


def test_an_override_sets_in_before_a_limit_on_either_side():
    evidence = probed(Pipe)
    growth = Growth(evidence, evidence.blank(), evidence.episodes, [(2, 332.0), (2, 300.0)])
    upper, lower = (move.term.block for move in growth.overrides())
    assert upper.above and upper.level < 332 and not lower.above and lower.level > 300


def test_an_integral_does_not_wind_up():
    structure = blank(Box(-9, 9, (2,)), Box(-1, 1))
    [valve] = structure.actuators
    gains = {Term(valve, blocks.Proportional(ERROR)): 1.0, Term(valve, blocks.Integral(ERROR)): 0.2}
    policy, memory = structure.plus(gains).policy(), {}
    assert [policy.step(memory, np.array([0.0, 0.1]))[0] for _ in range(3)] == pytest.approx([0.1, 0.12, 0.14])
    for _ in range(500):
        policy.step(memory, np.array([0.0, 5.0]))
    assert policy.step(memory, np.array([0.5, 0.0]))[0] < 0.6


def resonator(period):
    structure = blank(Box(-9, 9, (2,)), Box(-1, 1))
    return structure.plus({Term(structure.actuators[0], blocks.Resonance(ERROR, period, 0.0)): 0.05}).policy()


def test_a_resonator_cancels_a_sine_and_recovers_after_its_actuator_was_out():
    policy, memory = resonator(12.5), {}

    def largest_late_error(steps, actuator_gain):
        command, errors = 0.0, []
        for step in range(steps):
            errors.append(actuator_gain * command + 0.9 * math.sin(2 * math.pi * step / 12.5))
            command = policy.step(memory, np.array([errors[-1], 0.0]))[0]
        return max(map(abs, errors[-25:]))

    assert largest_late_error(500, 1) < 1e-3
    largest_late_error(5000, 0)
    assert largest_late_error(600, 1) < 1e-3


def test_no_constant_lifts_the_bound_on_a_resonator():
    written = resonator(12.5)
    policy, memory = Policy(written.form, 1e6 * written.params), {}
    for step in range(100):
        policy.step(memory, np.array([math.sin(2 * math.pi * step / 12.5), 0.0]))
    assert max(abs(value) for key, value in memory["memory"].items() if key != "step") == 2


@pytest.mark.parametrize(
    "block",
    [blocks.Wave(CYCLE, 2, 1.0), blocks.Wave(Cycle(None, 7.25), 1, 3.0), blocks.Resonance(ERROR, 12.5, 0.8)],
    ids=lambda block: type(block).__name__,
)
def test_a_periodic_block_has_no_counter_that_outgrows_single_precision(block):
    structure = blank(Box(-9, 9, (2,)), Box(-1, 1))
    program = lowered(structure.plus({Term(structure.actuators[0], block): 0.1}).policy())
    assert not Clocks(program).unbounded and not CText(program, "float").clock_line


def test_any_names_become_safe_and_distinct_identifiers():
    names = ["class", "max", "__import__('os')", "2 nd\nline", "Füllstand", "Füllstand", "水位", "BIAS"]
    structure = blank(Box(-9, 9, (8,)), Box(-np.inf, np.inf), names)
    policy = structure.plus({Term(ACTUATOR, blocks.Proportional(Reading(i))): 2.0**i for i in range(8)}).policy()
    assert policy.step({}, np.ones(8)) == [255]
    assert not any(isinstance(node, ast.Call | ast.Import) for node in ast.walk(ast.parse(policy.form.source)))


@pytest.mark.parametrize("result", ["GAIN * obs[0]", "[GAIN * obs[0]]", "np.array([GAIN * obs[0]])"])
def test_a_term_is_added_to_anothers_program_whatever_it_returns(result):
    structure = blank(Box(-9, 9, (2,)), Box(-np.inf, np.inf))
    source = f"GAIN = 2.0\nK_OBS1 = 7.0\n\ndef act(obs, memory):\n    return {result}\n"
    theirs = program_policy(source, structure.observation, structure.action)
    grown = structure.around(theirs, np.zeros(2)).plus({Term(ACTUATOR, blocks.Proportional(Reading(1))): 10.0})
    assert grown.policy().step({}, np.array([1.0, 3.0])) == [32]
    retuned = grown.tuned(Policy(grown.policy().form, [5.0, 7.0, 1.0]))
    assert retuned.policy().step({}, np.array([1.0, 3.0])) == [8]


@pytest.mark.parametrize(
    ("observation", "action", "kind"),
    [
        (Box(-2, 2, (3,)), Box(-1, 1, (2,)), "linear"),
        (Box(-2, 2, (3,)), Discrete(3, start=-1), "mlp"),
        (gym.spaces.Tuple([Discrete(3, start=1), Box(-1, 1)]), gym.spaces.MultiBinary(2), "mlp"),
        (MultiDiscrete([3, 4], start=[1, -2]), MultiDiscrete([2, 3]), "table"),
        (Discrete(5), Discrete(3, start=2), "table"),
    ],
)
def test_a_policy_without_memory_acts_the_same_as_a_program(observation, action, kind):
    form = choose_form(Layout.of(observation, "observation"), Layout.of(action, "action"), kind)
    policy = Policy(form, form.random_params(np.random.default_rng(0)))
    program = as_program(policy)
    observation.seed(0)
    for values in (form.observation.values(observation.sample()) for _ in range(30)):
        assert program.step({}, values) == pytest.approx(policy.step({}, values), abs=1e-6)
