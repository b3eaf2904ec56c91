import re

import numpy as np
import pytest
from toy_tasks import Setpoint, guesser, prompt_of

import reflectrl
from reflectrl.policy_search.llm.review import informative_steps


class Echo(Setpoint):
    """Pays for saying the observation of three steps ago, squared. No block does that."""

    def reset(self, *, seed=None, options=None):
        self.past = [0.0] * 3
        return super().reset(seed=seed)

    def step(self, action):
        reward = -abs(float(action[0]) - 0.8 * self.past[0] ** 2)
        self.past = [*self.past[1:], self.error]
        self.error, self.time = self.np_random.uniform(-1, 1), self.time + 1
        return self.observe(), reward, False, self.time >= 12, {}


RIGHT = """GAIN = 0.3


def act(obs, memory):
    line = memory.setdefault("line", [0.0, 0.0, 0.0])
    line.append(obs[0])
    return GAIN * line.pop(0) ** 2
"""
CRASHES = "def act(obs, memory):\n    level = obs[0]\n    return obs[5]\n"
ENDLESS = "def act(obs, memory):\n    while True:\n        pass\n"
READS_A_FILE = "def act(obs, memory):\n    return float(open('gain.txt').read())\n"


class Scripted:
    """Gives its programs in turn, and then the last again."""

    def __init__(self, *programs):
        self.programs, self.prompts = programs, []

    def __call__(self, messages):
        self.prompts.append(prompt_of(messages))
        number = min(len(self.prompts), len(self.programs))
        return f"Idea number {number}.\n```python\n{self.programs[number - 1]}```"


@pytest.mark.slow
def test_the_model_gives_the_structure_and_the_tuner_the_constants(search):
    options = {"policy": "program", "episodes": 300, "max_calls": 3, "description": "Repeat an echo.", "margins": "off"}
    result = search(Echo(), model=(model := Scripted(RIGHT)), **options)
    assert result.constants["GAIN"] == pytest.approx(0.8, abs=0.02) and result.heldout_return > -0.1
    assert result.proposed_by == "search" and "tuner" in result.refined_by
    first, second = model.prompts[:2]
    assert "Repeat an echo." in first and "at most 12 steps" in first and "3 replies left" in first
    assert all(
        text in second
        for text in ("Idea number 1.", "GAIN: 0.3 ", "2 replies left", "The worst and a median one", " +- ")
    )
    assert "episodes fail" not in second
    assert search(Echo(), model=Scripted(RIGHT), **options).summary == result.summary


def test_each_bad_program_fails_alone_and_is_sent_back_with_its_line(search):
    model = Scripted(CRASHES, ENDLESS, READS_A_FILE, RIGHT)
    result = search(Echo(), model=model, policy="program", episodes=200, max_calls=4, margins="off")
    assert "line 3, `return obs[5]`: IndexError" in model.prompts[1] and "line 2" in model.prompts[2]
    assert re.search(r"could not be used.*line 2.*open", model.prompts[3], re.IGNORECASE)
    assert result.heldout_return > -0.3


@pytest.mark.slow
def test_a_model_that_writes_no_program_leaves_the_search_to_the_blocks(search):
    result = search(Setpoint(), model=lambda _: "I would rather not.", policy="program", episodes=200, margins="off")
    assert result.heldout_return > -0.3 and result.policy_class == "program"


@pytest.mark.slow
def test_a_cut_run_resumes_without_repeating_a_call(search, tmp_path):
    options = {"policy": "program", "episodes": 200, "max_calls": 3}
    whole = search(Echo(), model=Scripted(RIGHT), **options)
    lines = (whole.folder / "journal.jsonl").read_text().splitlines(keepends=True)
    second_call = [place for place, line in enumerate(lines) if line.startswith('{"kind":"call"')][1]
    (whole.folder / "journal.jsonl").write_text("".join(lines[: second_call + 1]))
    (whole.folder / "summary.json").unlink()
    assert reflectrl.resume(whole.folder, task=Echo(), model=(model := Scripted(RIGHT))).summary == whole.summary
    assert len(model.prompts) == whole.model_calls - 2


@pytest.mark.parametrize("options", [{"policy": "program"}, {}, {"method": "r2po", "rollouts": 4, "warmup": 0}])
def test_the_model_is_told_the_limits_and_sees_a_violating_episode(search, options):
    prompts = []

    def model(messages):
        prompts.append(prompt_of(messages))
        return Scripted(RIGHT)(messages) if options.get("policy") else guesser(messages)

    search(Echo(), model=model, episodes=150, max_calls=4, limit="obs <= 0.5", heldout_episodes=2, **options)
    assert "obs <= 0.5" in prompts[0] and any("It broke `obs <= 0.5`" in prompt for prompt in prompts)


class Lag(Setpoint):
    """A lag of five steps after a delay of two, whose gain differs between episodes. It is read with noise."""

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.gain, self.line, self.level = self.np_random.uniform(1, 3), [0.0, 0.0], 0.0
        return np.zeros(1), {}

    def step(self, action):
        self.line.append(float(action[0]))
        self.level += (1 - np.exp(-1 / 5)) * (self.gain * self.line.pop(0) - self.level)
        self.time += 1
        reading = self.level + 0.01 * self.np_random.normal(size=1)
        return reading, -abs(self.level - 0.5), False, self.time >= 60, {}


def integrating(gain):
    return f"""KP = {gain}
def act(obs, memory):
    memory["sum"] = memory.get("sum", 0.0) + 0.2 * KP * (0.5 - obs[0])
    return memory["sum"] + KP * (0.5 - obs[0])
"""


STEP_TEST = "```\n```python\nLAST_ROW = 5\ndef experiment(obs, memory):\n    return 0.25\n"


@pytest.mark.slow
def test_the_model_is_shown_the_plant_its_experiment_and_the_worst_case(search):
    model = Scripted(integrating(0.6) + STEP_TEST, integrating(0.05))
    search(Lag(), model=model, policy="program", episodes=140, max_calls=3, heldout_episodes=0)
    first, second, third = model.prompts
    delay, lag = map(float, re.search(r"exp\(-([\d.]+)\*s\) / \(([\d.]+)\*s", first).groups())
    assert delay == pytest.approx(2, abs=0.3) and lag == pytest.approx(5, abs=1)
    assert re.search(r"overall gain is 0\.\d+ to 1\.\d+ times the above, and lags and delays are the same", first)
    assert re.search(r"noise is at most about 0\.0(09|1)", first) and "1.5 times higher" in first
    assert re.search(r"t obs reward\n1 0 .*\n2 .*\n3 .*\n4 .*\n5 .*\nIn all these rows: action=0.25", second)
    assert re.search(r"\nWith (a delay|1.5 times|the gain|a constant).*:\nt ", second)
    assert "The leading program (your number 1" in third and "Your latest program (your number 2" in third
    assert "Your experiment" not in third and "def experiment" not in third


@pytest.mark.parametrize(("episodes", "margins"), [(24, "off"), (40, "off"), (200, "on")])
def test_every_promised_call_is_made(search, episodes, margins):
    model = Scripted(*(integrating(gain) for gain in np.linspace(0.05, 1, 8)))
    search(
        Setpoint(), model=model, policy="program", episodes=episodes, max_calls=8, margins=margins, heldout_episodes=0
    )
    promises = [int(re.search(r"You have (\d+) repl", each)[1]) for each in model.prompts]
    assert promises == list(range(promises[0], 0, -1)) and promises[0] >= min(8, episodes // 11)


def test_a_start_that_cannot_become_c_is_named_before_the_search(search, tmp_path, caplog):
    (start := tmp_path / "mine.py").write_text("def act(obs, memory):\n    return -len(set(obs))\n")
    search(Setpoint(), start=start, episodes=4, margins="off", heldout_episodes=0)
    assert "mine.py will not export to C: line 2: set does not compile; use it at" in caplog.text


def test_a_trace_is_dense_where_something_happens():
    time = np.arange(1000)
    signal = np.exp(-time / 5) + (time >= 600) * np.exp(-(time - 600).clip(0) / 5)
    steps = np.array(informative_steps(signal[:, None], 40, events=[300]))
    settled = (steps % 600 > 40).sum()
    assert {0, 300, 599, 600, 999} <= set(steps) and settled < len(steps) / 2
