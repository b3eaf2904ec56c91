import ast
import textwrap

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reflectrl.prof.grammar import Grammar, Variable, identifiers, sentence_of
from reflectrl.prof.refinement import COMPILED_NUMPY
from reflectrl.prof.reward_code import Rejection, extract_program, tunable_constants, tune, with_constants
from reflectrl.prof.sandbox_worker import Reward
from reflectrl.programs.runtime import library

OBS, ACTION, NEXT_OBS = (np.random.default_rng(seed).normal(size=(40, size)) for seed, size in enumerate((4, 2, 4)))


def function(body):
    return "import math\nimport numpy as np\ndef reward(obs, action, next_obs):\n" + textwrap.indent(body, "    ")


def compiled(source):
    reward = Reward(source)
    rewards = reward((OBS.T, ACTION.T, NEXT_OBS.T))
    assert reward.is_compiled
    return rewards


def evaluated(source):
    reward, batch = Reward(source), (OBS.T, ACTION.T, NEXT_OBS.T)
    reward.verify(batch, reward(batch))
    return reward(batch)


def assert_as_python(source, run=compiled):
    namespace = {}
    exec(source, namespace)
    with np.errstate(all="ignore"):
        plain = [float(namespace["reward"](*row)) for row in zip(OBS, ACTION, NEXT_OBS, strict=True)]
    np.testing.assert_allclose(run(source), plain, rtol=1e-6, atol=1e-9)


def test_a_dict_of_terms_can_be_summed():
    assert_as_python(
        """
WEIGHTS = {"speed": 2.0, "effort": -0.1}

def reward(obs, action, next_obs):
    terms = {"speed": next_obs[0], "effort": action[0] ** 2}
    weighted = sum(WEIGHTS[name] * term for name, term in terms.items())
    return weighted + sum(terms.values()) + sum(terms[name] for name in WEIGHTS.keys())
"""
    )


ORDINARY = '''
"""A reward for a hopper."""
from __future__ import annotations

import math
from math import cos, pi
from typing import Optional, Sequence

import numpy as np
import numpy.typing as npt
from numpy.linalg import norm

TARGET: npt.NDArray[np.float64] = np.array([1.25, 0.0])
WEIGHTS = {"forward": 1.5, "effort": 1e-3}
Q = np.diag([1.0, 0.1])


def _wrap(angle: float) -> float:
    return (angle + pi) % (2 * pi) - pi


def huber(x: float, delta: Optional[float] = None) -> float:
    if delta is None:
        delta = 1.0
    if abs(x) <= delta:
        return 0.5 * x**2
    return delta * (abs(x) - 0.5 * delta)


def split(state: Sequence[float]) -> tuple[float, float]:
    return state[0], state[1]


def reward(obs: np.ndarray, action: np.ndarray, next_obs: np.ndarray) -> float:
    """Forward progress, upright and smooth."""
    obs = np.asarray(obs, dtype=np.float64).reshape(-1)
    action = np.atleast_1d(np.array(action, dtype=float)).flatten()
    assert obs.shape == (4,), f"bad shape {obs.shape}"
    if action.size != 2 or obs.ndim != 1:
        raise ValueError("unexpected shape")
    if not np.all(np.isfinite(next_obs)):
        return -10.0
    height, angle = split(next_obs)
    *_, speed = next_obs
    bell = lambda x, width=0.5: math.exp(-((x / width) ** 2))

    def cost(error):
        return float(error @ Q @ error) * height

    total = WEIGHTS["forward"] * float(np.clip(speed, -1.0, 1.0)) + cos(_wrap(angle)) + bell(angle, width=2.0)
    total -= WEIGHTS["effort"] * float(np.sum(np.square(action))) + cost(next_obs[:2] - TARGET)
    for index, weight in enumerate([0.1, 0.2]):
        if action[index] > 0.5:
            total -= weight * huber(action[index], delta=0.7)
        elif -0.2 < action[index] < 0.2 and not speed < 0:
            total += weight
    healthy = height > -0.7 and abs(angle) < 1.2
    if not healthy:
        return float(total - 5.0)
    total += sum(min(x, 0.0) for x in obs[1:]) - norm(next_obs - obs) + (1.0 if speed > 0 else 0.0)
    return float(np.nan_to_num(total, nan=0.0, posinf=1e6))
'''


def test_ordinary_code_passes_and_gives_what_python_gives():
    assert_as_python(ORDINARY)


@pytest.mark.parametrize(
    "body",
    [
        "return obs.sum() + obs.mean() + obs.max() - action.min() + np.std(obs) + np.prod(action, axis=-1)",
        "return np.dot(obs[:2], action) + obs.dot(next_obs) + np.array([[1, 2], [3, 4]]).dot(action)[1]",
        "return np.linalg.norm(obs, ord=1) + np.linalg.norm(obs, np.inf) + np.linalg.norm([obs[0], 2.0])",
        "return np.sum(np.where(obs > 0, obs, 0.1 * next_obs)) + np.sum((obs > 0) & (obs < 1)) + np.mean(~(obs > 0))",
        "return max(obs) + min(obs[0], 1, action[1]) + max(abs(x) for x in action) + len(obs) + round(obs[0], 1)",
        "return np.sum(np.diff(np.concatenate([obs[::2], action, [1.0]]))) + obs[[0, -1]].sum() + obs[-1]",
        "return float(int(3 * obs[0]) in (0, 1)) + (obs[0] > 0 or obs[1]) + any(x > 1 for x in obs)",
        "del action\nreturn math.log(2 + obs[0] ** 2, 10) + pow(obs[1], 3) + 7 // 2 + math.hypot(*obs[:2])",
        "return sum([a * b for a, b in zip(obs, next_obs)]) + sum(obs[i] for i in range(len(obs)) if i % 2)",
        "for x in obs:\n    if x > 1:\n        return x\n    if x < -1:\n        return 0\nreturn -1",
        "if obs[0] > 0:\n    if obs[1] > 0:\n        return 1\n    x = 2\nelse:\n    x = 3\nreturn x",
        "if len(obs) > 9:\n    return obs[9]\nreturn np.squeeze(action[:1]) + action[1:].item() + np.ones(4) @ obs",
        "terms = []\nfor x in obs:\n    if x > 0:\n        terms.append(x)\nterms.extend(action)\nreturn sum(terms)",
        "parts = {}\nparts['a'] = obs[0]\nparts['b'] = parts['a']\nparts['a'] = 2.0\nreturn sum(parts.values())",
        "return np.logaddexp(0, 900 * obs).sum() + np.logaddexp(obs[0], obs[0]) + np.isclose(obs, 0.1, atol=0.5).sum()",
        "r = 0\nfor x in obs:\n    if x < -1:\n        continue\n    if x > 1:\n        break\n    r += x\nreturn r",
        "try:\n    return float(action[0] ** 2)\nexcept (IndexError, TypeError):\n    return 0.0",
        "a = action[0] if isinstance(action, (list, np.ndarray)) and hasattr(obs, '__len__') else action\nreturn a",
        "a, b = map(float, obs[:2])\nreturn np.interp(a, [0, 1, 5], [1, 0.5, 0]) + b * action @ np.eye(2) @ action",
    ],
)
def test_compiled_code_gives_what_python_gives(body):
    assert_as_python(function(body))


@pytest.mark.parametrize(
    "body",
    [
        "x = abs(obs[0]) + 1\nwhile x > 0.1:\n    x /= 2\nreturn x",
        "with np.errstate(over='ignore'):\n    return np.exp(obs[0])",
        "parts = dict(a=1.0)\nif obs[0] > 0:\n    parts['b'] = obs[1]\nparts['a'] += 1\nreturn parts.get('b', 2.0)",
        "parts = {'a': 1.0}\nsame = parts\nparts['a'] = obs[0]\nreturn same['a']",
        "x = np.zeros(2)\nx[0] = obs[0]\ny = x\ny += 1\nreturn x.sum()",
        "x = obs * 2\ny = x\ny += 1\nreturn x.sum()",
        "return [1.0, 2.0][int(action[0] > 0)] + np.outer(obs, action)[1, 0] + np.median(obs) + sorted(obs)[1]",
        "return sum([obs[0], 1.0] + [obs[1], 2.0]) + len([0.0] * 3) + sum(x for x in obs if x > 0)",
        "try:\n    return math.sqrt(obs[0])\nexcept ValueError:\n    return -1.0",
        "try:\n    return min(1 / int(obs[0]), 5)\nexcept ZeroDivisionError:\n    return obs[1]",
        "try:\n    return obs[7]\nexcept IndexError:\n    return obs[1]",
        "return float((obs[0] > 0) + (obs[1] > 0)) + isinstance(obs[0], float)",
        "def total(*terms, scale=2):\n    return scale * sum(terms)\nreturn total(*obs) + np.eye(2)[0, 1]",
    ],
)
def test_other_programs_give_what_python_gives_compiled_or_not(body):
    assert_as_python(function(body), evaluated)


def test_every_function_that_the_prompt_lists_is_in_the_library():
    assert {"logaddexp", "nan_to_num", "linalg.norm"} <= set(COMPILED_NUMPY)
    assert {name.partition(".")[0] for name in COMPILED_NUMPY} <= library.MODULES["numpy"]


leaves = st.sampled_from(["obs[0]", "obs[3]", "action[1]", "next_obs[2]", "0.5", "2", "np.sum(action)"])
forms = ["({} + {})", "({} * {})", "min({}, {})", "np.tanh({} - {})", "({} if {} > 0.1 else 1.0)", "abs({} or {})"]
expressions = st.recursive(leaves, lambda inner: st.builds(str.format, st.sampled_from(forms), inner, inner))
simple = st.builds(str.format, st.sampled_from(["x += {}", "x = {}", "return x - {}"]), expressions)
branch = "if {} > x:\n{}\nelse:\n{}".format
indented = lambda inner: st.lists(inner, min_size=1, max_size=2).map(lambda x: textwrap.indent("\n".join(x), "  "))  # noqa: E731
statements = st.recursive(
    simple, lambda inner: st.builds(branch, leaves, indented(inner), indented(inner)), max_leaves=6
)


@pytest.mark.slow
@settings(max_examples=20)
@given(st.lists(statements, max_size=3))
def test_random_programs_give_what_python_gives(body):
    assert_as_python(function("\n".join(["x = 0.0", *body, "return x"])))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("import os\nreturn 1", "line 4: cannot import os"),
        ("return velocity", "`velocity` is not defined"),
        ("if obs[0] > 0:\n    x = 1\nreturn x", "line 6, `return x`: UnboundLocalError"),
        ("if obs[0] > 0:\n    return 1", "returns None"),
        ("return obs[4]", "line 4: index 4 is out of range: obs has 4 entries"),
        ("if obs[0] > 99:\n    return action[-3]\nreturn 0", "index -3 is out of range"),
        ("return obs[2:9].sum()", "slice is out of range"),
        ("return obs[int(9 * action[0])]", "line 4, .*IndexError"),
        ("while True:\n    pass", "every loop ends"),
        ("for i in range(10**12):\n    pass\nreturn 1", "1,000,000 entries"),
        ("for i in range(999):\n    for j in range(999):\n        pass\nreturn 1", "every loop ends"),
        ("return reward(obs, action, next_obs)", "RecursionError"),
        ("return np.zeros(10**10).sum()", "1,000,000 entries"),
        ("return len('a' * 10**10)", "1,000,000 entries"),
        ("obs[0] = 1\nreturn 1", "read-only"),
        ("return np.abs(obs, obs).sum()", "read-only"),
        ("return -action**2", r"array of shape \(2,\)"),
        ("return (obs + action).sum()", r"shapes \(4,\) \(2,\)"),
        ("return None", "a number"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_program_is_rejected_with_its_reason(body, reason):
    with pytest.raises(Rejection, match=reason):
        evaluated(function(body))


def test_a_reward_may_not_remember_earlier_calls():
    with pytest.raises(Rejection, match="remembers earlier calls"):
        evaluated("SEEN = []\n" + function("SEEN.append(obs[0])\nreturn sum(SEEN)"))


@given(st.text(max_size=60))
def test_any_reply_is_accepted_or_rejected_but_never_a_crash(text):
    try:
        assert evaluated(extract_program(function(f"return {text}"))).shape == (40,)
    except Rejection as rejection:
        assert str(rejection)


BARE = "def reward(obs, action, next_obs):\n    return np.abs(obs[0])"


@pytest.mark.parametrize(
    "reply",
    [
        BARE,
        f"Here it is:\n\n{BARE}\n\nIt pays for distance.",
        f"A draft:\n```python\n{BARE} + 1\n```\nFinal:\n```py\n{BARE}\n```\nUse:\n```\nreward(a, b, c)\n```",
        f"1. The code\r\n   ```\r\n{textwrap.indent(BARE, '   ')}\r\n   ```",
        f"```python\nimport numpy as np\n\n\n{BARE}",
        f"~~~python\nimport numpy as np\n~~~\nThen:\n~~~python\n{BARE}\n~~~",
        f"```python\n{BARE}\n```\nIt replaces:\n```python\n{BARE} * obs[1]\n```",
        f"```python\n{BARE}\n\n\nif __name__ == '__main__':\n    obs = [1]\n\n    print(reward(obs, 0, 0))\n```",
    ],
)
def test_the_program_is_found_in_a_reply(reply):
    assert extract_program(reply, [f"{BARE} * obs[1]"]) == f"import numpy as np\n\n\n{BARE}\n"


GRAMMAR = Grammar(
    [
        Variable("height", "obs", 0, -1, 1, 1250.0),
        Variable("height_rate", "obs", 1, -1, 1, -0.00001234),
        Variable("stuck", "obs", 2, 1, 1, 1),
        Variable("push", "action", 1, -1, 1, 0),
    ]
)


@settings(max_examples=20)
@given(st.integers(0, 10**6))
def test_every_sentence_of_the_grammar_is_a_valid_program(seed):
    program = GRAMMAR.program(GRAMMAR.draw(np.random.default_rng(seed)))
    assert_as_python(program)
    assert np.ptp(compiled(program)) > 0 and "stuck" not in program
    assert GRAMMAR.program(sentence_of(program)) == program


def test_random_programs_and_the_embedded_model_share_one_language():
    llguidance = pytest.importorskip("llguidance")
    tokenizer, generator = llguidance.LLTokenizer("byte"), np.random.default_rng(0)

    def accepts(sentence):
        matcher = llguidance.LLMatcher(tokenizer, GRAMMAR.lark(), log_level=0)
        return matcher.consume_tokens(tokenizer.tokenize_str(sentence)) and matcher.is_accepting()

    assert all(accepts(GRAMMAR.draw(generator)) for _ in range(30))
    assert not accepts("return 1.0") and not accepts("return 1.0 + 1.0 * stuck")


def test_names_from_a_file_never_become_code():
    names = ["Speed (m/s)", "speed m s", "abs", "x = 1\nimport os", "", "2fast", "obs_0"]
    fallbacks = [f"obs_{index}" for index in range(7)]
    assert identifiers(names, fallbacks) == ["speed_m_s", "obs_1", "obs_2", "x_1_import_os", *fallbacks[4:]]


def test_tuning_changes_weights_and_nothing_else():
    source = function("return -2.0 * obs[1] ** 2.0 / (3 + 1e-8) + len('é') * 0.5  # 1.0 stays")
    constants = tunable_constants(source)
    assert [node.value for node in constants] == [2.0, 0.5]
    assert with_constants(source, constants, [0.012345, 40]) == source.replace("-2.0", "-0.0123").replace("0.5", "40.0")


def test_tuned_constants_share_one_compilation(monkeypatch):
    source = function("return 0.125 * obs[0] - 4.0 * action[1] ** 2")
    assert_as_python(source)
    monkeypatch.delattr("reflectrl.prof.sandbox_worker.lower_reward")
    assert_as_python(with_constants(source, tunable_constants(source), [3.0, 0.02]))


def test_tuning_keeps_to_the_marks():
    source = "A = -2.0  # in [-3, -1]\nB = 0.5  # fixed\n" + function("return A * obs[0] + B + 1.5")
    constants = tunable_constants(source)
    assert with_constants(source, constants, [9.0, 7.0]) == source.replace("2.0", "3.0").replace("1.5", "7.0")


def test_tuning_finds_the_best_constant():
    def objective(source):
        return -abs(np.log(ast.literal_eval(source) / 7))

    assert ast.literal_eval(tune("1.0", objective, 200, seed=0)) == pytest.approx(7, rel=0.05)
