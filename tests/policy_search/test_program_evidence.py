"""What a model that writes programs is shown, what is read from its replies, and what the tuner hands back."""

import base64
import io
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from reflectrl.models.chat import BadReply, estimate_tokens
from reflectrl.policies.program import program_policy
from reflectrl.policy_search.candidate import Candidate, Outcome
from reflectrl.policy_search.llm.plant_facts import documentation
from reflectrl.policy_search.llm.program_replies import read_answer
from reflectrl.policy_search.llm.traces import Ending, Traces
from reflectrl.policy_search.numeric.tuner import Tuner
from reflectrl.policy_search.objective import Objective
from reflectrl.policy_search.state import Seeds
from reflectrl.rollouts.episodes import Episodes, Trajectory
from reflectrl.tasks.limits import Limits
from reflectrl.tasks.loading import load_task

PENDULUM = load_task("Pendulum-v1")


def episode(rewards, terminated=False):
    steps = len(rewards)
    readings = np.random.default_rng(0).normal(size=(steps + 1, 4))
    return Trajectory(readings[:, :3], readings[:-1, 3:], np.array(rewards, float), terminated)


def digest(*paths, tokens=600):
    episodes = Episodes(np.array([each.rewards.sum() for each in paths]), np.ones(len(paths)), paths)
    return Traces(PENDULUM, Limits((), PENDULUM.observation, PENDULUM.action), tokens, draws=True).digest(episodes)


def steps_in(table):
    return [int(first) for line in table.splitlines() if (first := line.split()[0]).isdigit()]


@pytest.mark.parametrize(
    ("rewards", "terminated", "ending"),
    [
        ([1, 1, 1], False, Ending.TIME_LIMIT),
        ([1, 1, 1], True, Ending.FAILURE),
        ([-1, -1, -1], True, Ending.SUCCESS),
        ([-1, -1, 0], True, Ending.SUCCESS),
        ([3, -2, 100], True, Ending.SUCCESS),
        ([3, -2, -100], True, Ending.FAILURE),
        ([0.3, 0.1, 0.2], True, Ending.UNCLEAR),
        ([5], True, Ending.UNCLEAR),
    ],
)
def test_success_is_told_from_failure(rewards, terminated, ending):
    assert Ending.of(episode(rewards, terminated)) is ending


def test_the_steps_before_a_failure_come_first_and_are_consecutive():
    found = digest(episode([1.0] * 300), episode([1.0] * 300), episode([1.0] * 120 + [-50], terminated=True))
    summary, first, *_ = found["texts"]
    assert found["fails"] and "1 of 3 ended early in failure, with returns 70 at step 121" in summary
    shown = steps_in(first)
    assert len(shown) > 10 and shown == list(range(122 - len(shown), 122)) and estimate_tokens(first) < 700
    assert Image.open(io.BytesIO(base64.b64decode(found["plot"]))).format == "PNG"


def test_a_transient_is_shown_from_just_before_it_begins():
    time = np.arange(400)
    summary, first, *_ = digest(episode(-np.exp(-abs(time - 200) / 5) * (time >= 200)))["texts"]
    assert steps_in(first)[:6] == [198, 199, 200, 201, 202, 203]
    assert "tenth of an episode: 0 0 0 0 0 -5.51 " in summary


def test_gymnasium_documents_a_task_that_the_user_does_not_describe():
    text = documentation(PENDULUM, 3000)
    assert "Angular Velocity" in text and not any(each in text for each in ("```", "http", "Version", "Arguments"))
    assert "g=3.7" in documentation(load_task("Pendulum-v1", kwargs={"g": 3.7}), 3000)
    assert 0 < estimate_tokens(documentation(PENDULUM, 200)) <= 200
    assert documentation(load_task("Pendulum-v1", description="Swing it up."), 3000) == ""


CONTROLLER = (
    "def act(obs, memory):\n    if not memory:\n        memory['sum'] = 0.0\n    return memory['sum'] + obs[0]\n"
)
EXPERIMENT = (
    "EPISODES = 9\nFIRST_ROW = 5\ndef experiment(obs, memory):\n    memory['k'] = 1\n    return act(obs, memory) + 1\n"
)


@pytest.mark.parametrize("between", ["", "```\nAnd a test.\n```python\n"])
def test_an_experiment_may_add_to_the_replys_controller(between):
    answer = read_answer(f"Why.\n```python\n{CONTROLLER}{between}{EXPERIMENT}```", PENDULUM, [])
    assert answer.policy.describe().strip() == CONTROLLER.strip()
    assert answer.experiment.policy.step({}, np.full(3, 0.5)) == [1.5]
    assert (answer.experiment.episodes, answer.experiment.rows) == (3, slice(4, 200))


def test_a_faulty_experiment_keeps_the_controller():
    answer = read_answer(
        f"```python\n{CONTROLLER}```\n```\ndef experiment(obs, memory):\n    open('a')\n```", PENDULUM, []
    )
    assert answer.policy and not answer.experiment.policy and "`open` is not allowed" in answer.experiment.fault


def test_a_program_that_does_not_compile_goes_back_with_its_line():
    with pytest.raises(BadReply, match=r"line 4, `return np.unique\(obs\).sum\(\)`: .* does not compile"):
        read_answer(
            "```python\nimport numpy as np\ndef act(obs, memory):\n    x = 1\n    return np.unique(obs).sum()\n```",
            PENDULUM,
            [],
        )


def tuned_gain(proposer):
    """A gain of 1 is best, except on the first seed that the tuner draws, where more is always better."""
    seeds, state = Seeds(0), SimpleNamespace(limit=300, remaining=300)
    context = SimpleNamespace(
        objective=Objective(), state=state, seeds=seeds, random=lambda _: np.random.default_rng(0)
    )
    source = "GAINS = [1.0, 1.0, 1.0]\ndef act(obs, memory):\n    return GAINS[0]\n"
    start, lucky = Candidate(program_policy(source, PENDULUM.observation, PENDULUM.action), proposer), Seeds(0).fresh(1)
    tuner = Tuner(context, start)
    while tuner.spent < 12 and (batch := tuner.ask()):
        while batch:
            for each in batch.candidates:
                gain = each.policy.params[0]
                each.outcomes |= {s: Outcome((gain if s in lucky else -abs(gain - 1),)) for s in batch.seeds}
            batch = tuner.tell(batch)
    return tuner.best.policy.params[0]


def test_one_lucky_seed_does_not_replace_what_the_model_wrote():
    assert tuned_gain("search") == 1 and tuned_gain("start") > 10
