"""The fail-safe, the bumpless start and gains at run time: in `act`, in exported Python and in C alike."""

import ctypes
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces

import reflectrl
from reflectrl import InputError
from reflectrl.evaluation.fail_safe import with_fail_safe
from reflectrl.exporting.c_files import CFiles
from reflectrl.exporting.library import build_library
from reflectrl.exporting.vectors import STATUSES
from reflectrl.policies.fail_safe import FailSafe
from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policies.source import policy_source
from reflectrl.policies.storage import load_controller, load_policy, save_policy
from reflectrl.rollouts.compiled.policies import code_of
from reflectrl.tasks.spaces import Layout

NAN, INF, WILD = np.nan, np.inf, -32768.0
SPACES = (
    Layout.of(spaces.Box(0, 100, (3,), float), "observation").named(["T", "sp", "P"], ""),
    Layout.of(spaces.Box(0, 1, (1,), float), "action").named(["u"], ""),
)
UNBOUNDED = Layout.of(spaces.Box(-INF, INF, (3,), float), "observation").named(["T", "sp", "P"], "")
GOOD = [40.0, 50.0, 1.0]  # on which the law gives 0.11, 0.12, 0.13 and so on


def program(*lines, choice="hold", observation=SPACES[0]):
    """A PI controller without anti-windup, and then these lines."""
    law = "T, sp, P = obs", 'memory["i"] = memory.get("i", 0.0) + KI * (sp - T)', 'u = KP * (sp - T) + memory["i"]'
    body = "".join(f"    {line}\n" for line in [*law, *lines, "return u"])
    source = f"import math\nKP = 0.01\nKI = 0.001\nHOT = 90.0\ndef act(obs, memory):\n{body}"
    return program_policy(source, observation, SPACES[1]).with_fail_safe(choice)


class InC:
    def __init__(self, policy, folder):
        files = CFiles(policy, "policy", "policy", "double")
        texts = {name: files.render(name) for name in ("policy.c", "policy.h")}
        compiler = ["gcc", "-Wall", "-Wextra", "-Werror", "-pedantic"]
        self.library, self.state = ctypes.CDLL(str(build_library(compiler, texts, folder))), (ctypes.c_double * 99)()

    def reset(self):
        self.library.policy_reset(self.state)

    def start_from(self, action, steps):
        assert not self.library.policy_start_from(self.state, (ctypes.c_double * 1)(*action), ctypes.c_long(steps))

    def act(self, readings):
        self.status = self.library.policy_step(
            self.state, (ctypes.c_double * 3)(*readings), u := (ctypes.c_double * 1)()
        )
        return u

    def last_status(self):
        return STATUSES[self.status]


@pytest.fixture
def play(tmp_path):
    """Returns the commands and statuses, after checking that the three forms of the policy agree on them."""
    built = {}

    def play(policy, readings, present=None):
        if policy not in built:
            exec(policy_source(policy), names := {})
            in_c = [InC(policy, tmp_path / str(len(built)))] if shutil.which("gcc") else []
            built[policy] = [policy, type("Exported", (), names), *in_c]
        results = []
        for each in built[policy]:
            each.reset()
            if present is not None:
                each.start_from([present], 4)
            results.append([(round(float(each.act(row)[0]), 9), each.last_status()) for row in readings])
        assert results[1:] == results[:-1]
        return [list(column) for column in zip(*results[0], strict=True)]

    return play


def at(T, P=1.0):
    return [T, 50.0, P]


def test_a_bad_reading_is_held_briefly_and_winds_nothing_up(play):
    policy = program(choice="hold,0.7")
    commands, statuses = play(policy, [GOOD, at(WILD), at(NAN), at(INF), at(201), at(-101), at(WILD), GOOD])
    assert commands == [0.11] * 6 + [0.7, 0.12]
    assert statuses == ["ok", *["holding"] * 5, "fail-safe", "ok"]
    assert play(policy, [at(NAN), at(-50), at(199)]) == [[0.7, 1, 0], ["fail-safe", "ok", "ok"]]


def test_without_a_range_a_jump_to_a_fault_code_is_bad_but_a_count_passes_through_it(play):
    policy = program(observation=UNBOUNDED)
    codes = [at(WILD), at(float(np.float32(-3276.8))), at(2**31 - 1), at(40, P=32767), at(WILD), at(WILD)]
    assert play(policy, [at(WILD), GOOD, *codes, GOOD])[0] == [0, *[0.11] * 6, 0, 0.12]
    sound = [32765, 32766, 32767, 32767, 32768, 1.7e9, 0, -32000, WILD, 101325, 1e4, 1e5]
    assert set(play(policy, [at(40, P) for P in sound])[1]) == {"ok"}
    assert play(policy, [at(40, 101325), at(40, WILD)])[1] == ["ok", "holding"]
    stated = policy.with_fail_safe(policy.fail_safe.stating({"P": [-4e4, INF]}, UNBOUNDED))
    assert play(stated, [GOOD, at(40, WILD), at(WILD)])[1] == ["ok", "ok", "holding"]
    assert stated.fail_safe.describe(UNBOUNDED, SPACES[1]).endswith("fault code such as -32768 in T, sp.")


def test_a_fault_code_that_sets_off_a_trip_winds_nothing_up(play):
    policy = program("if T > HOT: u = 0.9", observation=UNBOUNDED)
    commands, statuses = play(policy, [GOOD, at(32767), at(WILD), GOOD])
    assert (commands[1], commands[3], statuses[1:3]) == (0.9, 0.13, ["handled", "holding"])


def test_a_test_that_is_no_protection_does_not_let_a_wild_reading_in(play):
    policy = program('if abs(sp - T) > 0.5: memory["way"] = 0.1 if sp > T else -0.1', 'u += memory.get("way", 0.0)')
    assert play(policy, [GOOD, at(WILD), GOOD])[0] == [0.21, 0.21, 0.22]


def test_holding_never_overrides_a_protection(play):
    policy = program("if P > 5: u = min(u, 0.05)", "if T > HOT: u = 0.9")
    assert play(policy, [GOOD, at(WILD), at(NAN, P=6), GOOD])[0] == [0.11, 0.11, 0.05, 0.12]
    commands, statuses = play(policy, [GOOD, at(30000), [40, NAN, 6], GOOD])
    assert (commands[1:3], statuses[1:3]) == ([0.9, 0.05], ["handled", "holding"])
    assert play(policy, [GOOD, at(30000), at(-50)])[0][2] == pytest.approx(1 + 0.01 - 0.15 + 0.1)  # as if it were 200
    derated = program("u = min(u, 0.1 * (95 - T))")
    assert play(derated, [GOOD, at(30000), GOOD, at(INF)])[0][1::2] == [0, 0]


@pytest.mark.parametrize("bad", [at(NAN, P=6), at(WILD, P=6), at(40, P=NAN), at(40, P=5000)])
def test_a_latch_outlasts_a_step_that_stores_a_bad_number(play, bad):
    policy = program('memory["raw"] = P', 'if not P < 5: memory["latch"] = True', 'if memory.get("latch"): return 0.9')
    assert play(policy, [GOOD, bad, GOOD])[0] == [0.11, 0.9, 0.9]


def test_a_latch_in_the_first_step_does_not_skip_the_programs_start_up(play):
    source = """def act(obs, memory):
    if not memory:
        memory.update(last=obs[0], hot=False)
    u, memory["last"] = 0.5 + obs[0] - memory["last"], obs[0]
    memory["hot"] = memory["hot"] or obs[2] > 5
    return 0.9 if memory["hot"] else u
"""
    assert play(program_policy(source, *SPACES), [at(NAN, P=6), GOOD])[0] == [0.9, 0.9]


def test_a_start_is_bumpless_and_fades(play):
    assert play(program(), [GOOD] * 6, present=0.51)[0] == [0.51, 0.42, 0.33, 0.24, 0.15, 0.16]
    linear = Policy(choose_form(*SPACES), [0, 0, 0.1, 0])
    assert play(linear, [GOOD] * 5, present=0.5)[0] == [0.5, 0.4, 0.3, 0.2, 0.1]


def test_a_trip_and_a_clamp_win_during_the_start(play):
    policy = program("u = min(u, 0.4)", "if T > HOT: u = 0.0")
    assert play(policy, [GOOD], present=0.3)[0] == [0.3]
    assert play(policy, [GOOD, at(91), GOOD], present=0.8)[0] == [0.4, 0, 0.079]
    slow = program('u = memory["u"] = min(u, memory.get("u", 0.0) + 0.02)')
    assert play(slow, [GOOD], present=0.5)[0] == [0.5]  # a rate limit is about moves, and this is none
    source = """def act(obs, memory):
    u = min(0.6, 0.03 * (95 - obs[0]))
    if obs[0] > 80:
        u = min(u, 0.3)
    return 1.0 if abs(obs[0]) > 90 else u
"""
    one_sensor = program_policy(source, *SPACES)
    assert [play(one_sensor, [at(T)], present=0.8)[0] for T in (70, 88, 91)] == [[0.6], [0.3], [1]]


def test_only_gains_that_no_protection_reads_can_be_changed():
    files = CFiles(program("if T > HOT: u = 0.0"), "policy", "policy", "double")
    assert [gain.member for gain in files.gains] == ["kp", "ki"]


def test_predict_holds_each_environments_own_command():
    policy = program()
    _, state = policy.predict(np.array([GOOD, at(30)]))
    actions, state = policy.predict(np.array([at(WILD), at(30)]), state)
    assert actions.ravel().round(9).tolist() == [0.11, 0.24] and policy.last_status(state) == ["holding", "ok"]


@pytest.mark.parametrize(
    ("choice", "values", "hold"),
    [("idle", (0, 6), 0), (" Hold ", (0, 6), 5), ("[0.1, 9]", (0.1, 9), 0), ("hold; b = 3", (0, 3), 5)],
)
def test_the_choices(choice, values, hold):
    action = Layout.of(spaces.Box(np.float32([0, 3]), np.float32([0.1, 9])), "action").named(["a", "b"], "")
    chosen = FailSafe.idle(SPACES[0], action).choosing(choice, action)
    assert (chosen.values, chosen.hold) == (values, hold)


@pytest.mark.parametrize(
    ("choice", "message"),
    [("2", "from 0 to 1"), ("nan", "finite"), ("open", "not a number"), ("0,1", "one value for each"), ("v=1", "'v'")],
)
def test_a_bad_choice_is_refused(choice, message):
    with pytest.raises(InputError, match=message):
        program(choice=choice)


PLANT = """import gymnasium as gym, numpy as np
class Plant(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,), float), gym.spaces.Box(0, 1, (1,), float)
    def __init__(self, level=0.5, glitch=0.5):
        self.level, self.glitch = level, glitch
    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([self.level]), {}
    def step(self, action):
        self.steps += 1
        return np.array([self.glitch if self.steps == 2 else self.level]), float(action[0]), False, False, {}
"""


@pytest.mark.slow
@pytest.mark.usefixtures("simulator_in_this_process")
def test_a_simulators_glitch_meets_the_fail_safe_but_its_wrong_box_does_not(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    Path("plant.py").write_text(PLANT)
    Path("task.toml").write_text('env = "plant.py:Plant"\nmax_steps = 4\nfail_safe = [0.25]\n')
    Path("mine.py").write_text("K = 1.0\ndef act(obs, memory):\n    return min(1.0, K * obs[0])\n")

    def score(source="mine.py", **options):
        return reflectrl.evaluate(source, episodes=1, workers=1, **options)["mean_return"]

    assert score(task="task.toml", env_kwargs={"glitch": WILD}) == 1.75
    assert score(task="task.toml", env_kwargs={"level": 50}) == 3.5 and "far outside" in caplog.text
    options = {"env_kwargs": {"glitch": WILD}, "model": "none", "margins": "off", "heldout_episodes": 1, "workers": 1}
    summary = reflectrl.search("task.toml", start="mine.py", episodes=3, fail_safe="hold", out="run", **options).summary
    assert summary["fail_safe"] == {"values": [0], "hold": 5, "lowest": [-1], "highest": [2]}
    assert score("run") == summary["heldout_return"] == pytest.approx(4 / 3 * score("run", fail_safe="idle"))


@pytest.mark.parametrize(("glitch", "is_usual"), [(WILD, False), (9999.0, True)])
def test_a_code_that_the_simulator_gives_is_sound_unless_holding_earns_more(glitch, is_usual):
    class Simulator:
        def evaluate(self, policies, seeds, record=False):
            rows, memory = np.array([GOOD, at(40, 7e4), at(40, 7e4), [40, glitch, 1], GOOD]), {}
            earned = sum(policies[0].respond(memory, row) for row in rows)
            path = SimpleNamespace(observations=rows)
            return [SimpleNamespace(returns=earned, trajectories=[path], failure=None, failures=[])]

    task = SimpleNamespace(facts=SimpleNamespace(sensor_range={}))
    found = with_fail_safe(
        Policy(program(observation=UNBOUNDED).form, [0.01, 0.001, 90]), task, None, Simulator
    ).fail_safe
    assert (glitch not in found.codes_of(1)) == is_usual and found.usual_high[2] == 77000
    assert WILD in found.codes_of(2) and 65535 not in found.codes_of(2)
    assert FailSafe.from_json(json.loads(json.dumps(found.to_json())), UNBOUNDED, SPACES[1]) == found


def test_compiled_code_leaves_a_bad_reading_to_python():
    def compiled(policy, readings):
        code = code_of(policy)
        pointers = [np.array(each, float) for each in (policy.params, readings, [0] * code.memory_words, [0])]
        step = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 4)(code.address)
        return not step(*(each.ctypes.data for each in pointers))

    policy = program()
    assert [compiled(policy, at(T)) for T in (WILD, -100, 200, 201)] == [False, True, True, False]
    assert compiled(Policy(policy.form, policy.params), at(WILD))
    assert [compiled(program(observation=UNBOUNDED), at(T)) for T in (-999, -998, 3276, 3276.7)] == [0, 1, 1, 0]


def test_a_range_with_one_bound_or_none():
    box = Layout.of(spaces.Box(np.array([0, -INF, -INF]), np.array([INF, 5e3, INF]), dtype=float), "observation")
    found = FailSafe.idle(box, SPACES[1]).within(box)
    assert (found.lowest, found.highest) == ((-1000, -INF, -INF), (INF, 1e4, INF))
    assert found.stating({"obs[2]": [-5, 150]}, box).highest == (INF, 1e4, 150)
    with pytest.raises(InputError, match="from low to high"):
        found.stating({"obs[2]": [5, 1]}, box)


def test_the_fail_safe_is_stored_and_exported_and_an_older_policy_keeps_its_own(tmp_path):
    policy = program(choice="hold,0.7")
    save_policy(policy, tmp_path)
    reflectrl.export(tmp_path, out=tmp_path / "again.py")
    for again in (load_policy(tmp_path), load_controller(tmp_path / "again.py", *SPACES)):
        assert again.fail_safe.to_json() == policy.fail_safe.to_json()
    stored = json.loads((tmp_path / "policy.json").read_text())
    del stored["fail_safe"]
    (tmp_path / "policy.json").write_text(json.dumps(stored))
    assert [load_policy(tmp_path).act(each)[0] for each in (at(NAN), at(WILD))] == [0, 1]
