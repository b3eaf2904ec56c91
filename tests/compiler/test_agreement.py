"""Python, the machine code that Numba's episode loops call, and C take the same actions, and fail on the same step."""

import os
import shutil
from itertools import count, islice

import numpy as np
import pytest
from agreement import ACTION, OBSERVATION, STEPS, assert_agree, controller, in_numba, in_python
from program_generator import random_program

from reflectrl.compiler.c import CText
from reflectrl.compiler.cost import require_fit_for_c
from reflectrl.compiler.lowering.program import AlwaysFails, NotCompilable, lower
from reflectrl.exporting.lowering import lowered
from reflectrl.policies.program import program_policy
from reflectrl.policies.source import policy_source
from reflectrl.programs.subset import OutsideSubset
from reflectrl.rollouts.compiled.policies import code_of

pytestmark = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

PROGRAMS = int(os.environ.get("GENERATED_PROGRAMS", 25))  # benchmarks/programs.py runs 500


@pytest.mark.slow
def test_generated_programs_agree(tmp_path):
    sources = list(islice(filter(survives_a_step, map(random_program, count())), PROGRAMS))
    lengths = assert_agree(sources, tmp_path)
    assert (lengths == STEPS).mean() > 0.8 and (lengths < STEPS).any()


def survives_a_step(source):
    return len(in_python(program_policy(source, OBSERVATION, ACTION))) > 0


IDIOMS = [
    controller("""
        k = max(0, obs[0])
        a, b, c = np.array([k, 0.0]), np.array([k, 0], dtype=float), np.where(obs > 0, 1, 0.5)
        d, e = np.sign(obs) + k, np.append(np.zeros(9), 0)
        a[1] = b[1] = c[1] = d[1] = e[1] = 0.25
        return a + b + c[:2] + d[:2] + e[:2] + np.cumsum([k, 1])
    """),
    controller("""
        soft = np.logaddexp(0, 500 * obs)[0] + np.logaddexp(obs[0], obs[1]) + np.isclose(obs[0], 0.5) * obs.ndim
        return [soft, np.linalg.norm(obs, 1) + np.linalg.norm(obs, ord=np.inf) + (obs.squeeze().shape == (4,))]
    """),
    controller("""
        x = np.where(obs > 1, np.nan, obs)
        return np.nan_to_num(np.array([sorted(x)[1] + 10 * (np.median(x) != np.median(x)), np.sort(x)[2]]), nan=7.0)
    """),
    controller(
        "x = max(abs(obs[0]), 0.0)\nreturn [min(10, 1.0 / x) + min(10, (2 * x) ** -1), round(max(-5.0, obs[3]), 2)]"
    ),
    controller(
        'last = memory.get("last", 1.0)\nmemory["last"] = obs[3] - 2.675\n'
        "return [min(10, 1 / last), obs.argmax() // int(obs[0])]"
    ),
    controller("M = np.outer(obs, obs + 1)\nM = M.T\nM[0], M[1] = M[1].copy(), M[0].copy()\nreturn M[1, :2]"),
    controller("""
        def scaled(k):
            return lambda x: k * x
        gain = obs[0]
        f, fs = scaled(gain), [lambda x, k=k: k * x for k in (1, 2)]
        gain = 2.0
        return [f(gain), fs[0](obs[1])]
    """),
    controller("""
        def is_high(x):
            memory["calls"] = memory.get("calls", 0) + 1
            return x > 0
        return [any(map(is_high, obs)) + memory["calls"], all(math.log(x) > 0 for x in (0.5, obs[0]))]
    """),
    controller("x = 9000.0 + abs(obs[0])\nwhile x > 1:\n    x -= 2\nreturn [x, 0]"),
    controller("return [-7 // 2 + -7 % 3 + int(obs[0]) % -3, 1 // 0.1 + float(obs[1]) % -0.7]"),
    controller("x = obs.tolist()\nreturn [round(x[0]) + round(x[1]), round(x[0], 1) + round(x[3], 2)]"),
    controller("return [(obs[0] > 0) + (obs[1] > 0), (float(obs[0]) > 0) + (float(obs[1]) > 0)]"),
    controller("return [1 / obs[0], np.float32(obs[1])]"),
    controller("""
        if not memory:
            memory.update(total=0.0, last=None, steps=0)
        rate = 0.0 if memory["last"] is None else obs[0] - memory["last"]
        memory["last"] = obs[0]
        memory["total"] += obs[1]
        memory["steps"] += 1
        return rate, memory["total"] / memory["steps"]
    """),
    controller("""
        last = memory.get("last", obs)
        memory["last"] = obs
        memory["sum"] = memory.get("sum", 0.0) + (obs - last)
        return (memory["sum"] + obs)[:2]
    """),
    controller("""
        history = memory.setdefault("history", [])
        history.append(obs[0])
        if len(history) > 5:
            history.pop(0)
        return [np.mean(history) + np.median(history), history[-2] if len(history) >= 2 else np.std(history)]
    """),
    controller("""
        history = memory.setdefault("history", [])
        history.insert(0, obs[:2].copy())
        while len(history) > 3:
            history.pop()
        del history[4:]
        return np.mean(history, axis=0) + history[-1]
    """),
    controller(
        """
        line = memory.setdefault("line", [0.0] * int(round(DELAY / DT)))
        return [push(line, obs[0]), len(memory["line"]) + memory["line"][-1]]
        """,
        "DELAY = 0.31\nDT = 0.1\nKP = 1.0\ndef push(line, x):\n    line.append(KP * x)\n    return line.pop(0)",
    ),
    controller(
        """
        actions = []
        for axis in range(2):
            state = memory.setdefault(f"loop{axis}", {"sum": 0.0, "last": obs[axis]})
            actions.append(pid(state, obs[axis], GAINS[axis]))
        return actions
        """,
        """GAINS = [{"p": 1.0, "i": 0.1}, {"p": 2.0, "i": 0.3}]
def pid(state, error, gains):
    state["sum"] += error
    rate, state["last"] = error - state["last"], error
    return gains["p"] * error + gains["i"] * state["sum"] + rate""",
    ),
    controller(
        """
        mode = memory["mode"] = "up" if obs[0] > 0.5 else "down" if obs[0] < -0.5 else memory.get("mode", "hold")
        return [GAIN[mode] * obs[1], mode in ("up", "hold")]
        """,
        'GAIN = {"up": 1.0, "down": -2.0, "hold": 0.0}',
    ),
    controller(
        """
        x = memory.setdefault("x", np.zeros(2))
        p = memory.setdefault("p", np.eye(2))
        gain = p @ obs[:2] / (1 + obs[:2] @ p @ obs[:2])
        x += gain * (obs[2] - x.dot(obs[:2]))
        p -= np.outer(gain, obs[:2] @ p)
        p[0, 1] = p[1][0]
        return A @ memory["x"] + A.T[0] + p[:, 1]
        """,
        "import numpy as np\nA = np.array([[1.0, 0.5], [-0.2, 2.0]])",
    ),
    controller("""
        line = memory.setdefault("line", np.zeros(7))
        line[1:] = line[:-1]
        line[0] = obs[0]
        waves = np.sin(np.arange(1, 8) * memory.get("t", 0) * 2 * np.pi / 24)
        memory["t"] = memory.get("t", 0) + 1
        return [waves @ line, np.cumsum(line)[3] + np.diff(line).max() + np.polyval([1, 2, 3], obs[1])]
    """),
    controller("""
        obs[0] = 3
        obs -= 1
        first, *rest = obs
        best = max(range(3), key=lambda i: -abs(rest[i]))
        return np.concatenate([[first + best], np.linspace(0, 1, 5)[obs[[1, 2]].argmin() + 1 :][:1]])
    """),
    controller("""
        first = obs[0] < 9 and memory.get("t", 0) == 0
        memory["t"] = memory.get("t", 0) + 1
        if obs[0] < 9 and memory.get("u", 0) == 0:
            first = 5.0
        memory["u"] = 1
        a, b = [], [1.0]
        a, b = b, a
        b.append(2.0)
        return [first * 1.0 + len(a), np.prod(obs) + np.stack([obs, obs]).var()]
    """),
    controller("""
        line = memory.setdefault("line", deque([0.0] * 2, maxlen=5))
        line.appendleft(obs[0])
        spare = list(line)
        spare[1:2] = [7.0, 8.0]
        spare.reverse()
        spare += sorted(spare, reverse=True)[::2]
        total, rest = divmod(spare.index(7.0), 2)
        return [spare[-1] + spare[2] + total - rest, np.append(line, obs).reshape(-1)[3] + (8.0 in spare)]
    """),
    controller(
        """
        if not memory:
            memory.update(sent=[0.0] * 8)
        sent, delay = memory["sent"], int(DELAY)
        sent.append(sent[-1] / 2 + obs[0])
        seen = memory["seen"] = memory.get("seen", []) + [obs[1]]
        mean = sum(seen[-3:]) / min(len(seen), 3)
        return [sent[-1 - delay] + sum(sent[-4:-1]), mean if len(seen) > 6 else seen[-1]]
        """,
        "DELAY = 2.5",
    ),
    controller(
        """
        recent = memory.setdefault("recent", [])
        recent.append(obs[0])
        if len(recent) > STEPS:
            del recent[0]
        return [sum(recent) * STEPS, recent[0]]
        """,
        "WINDOW = 0.37\nSTEPS = max(1, WINDOW / 0.1)",
    ),
    controller("""
        large = [0.0]
        for x in obs:
            if abs(x) < 0.5:
                continue
            large.append(x)
        return [len(large), large[-1]]
    """),
    controller("""
        memory["seed"] = (memory.get("seed", 1) * 1103515245 + 12345) % 2**31
        memory["b"], memory["a"] = memory.get("a", (0, 0.0)), (memory["seed"] % 4, obs[0])
        place, value = memory["b"]
        return [obs[place] + value, [x * y for x in (1, 2) for y in obs][place + 3]]
    """),
    controller("""
        M = obs[:, None] * obs[np.newaxis] + np.diag([0.0, 1, 2, 3]) + obs[None, ::-1]
        M[:2, :2] += 4.0
        wide = np.hstack([M, np.ones(4)[:, None]])
        tall = np.vstack([np.concatenate([wide, M], axis=1), np.arange(9)])
        x = np.linalg.solve(M, obs) + np.diag(np.linalg.inv(M + np.identity(4))) + np.linalg.solve(M, wide)[:, 4]
        pairs = np.column_stack([x, obs]) @ np.linalg.inv([[0, 2], [1, 1]])
        return pairs[1] + tall[3:, 5] + np.trace(M @ M @ M.T) + np.hstack([1, obs])[:2] * np.count_nonzero(obs)
    """),
    controller(
        """
        x = memory.get("x", np.zeros(2))
        memory["x"] = x = AD @ x + BD[:, 0] * obs[0]
        return [scaled(K @ x)[0] / RADIUS + TABLE["up"][1], WEIGHTS[-1] * DT * len(WEIGHTS) + ORDER]
        """,
        """import scipy.linalg
from scipy.linalg import solve_discrete_are
DT, GAIN = 0.1, 2.0
Q = [1.0, 0.5]
WEIGHTS = []
def hold(*blocks):
    whole = scipy.linalg.expm(np.block([[*blocks], [np.zeros((1, 3))]]) * DT)
    return whole[:2, :2], whole[:2, 2:]
AD, BD = hold(np.array([[0, 1], [-2, -1]]), np.array([[0], [1]]))
P = solve_discrete_are(AD, BD, np.diag(Q), np.eye(1))
K = np.linalg.pinv(1 + BD.T @ P @ BD) @ BD.T @ P @ AD
x = np.linalg.eigvals(AD - BD @ K)
RADIUS, ORDER = np.abs(x).max(), len(x)
while sum(WEIGHTS) < GAIN:
    WEIGHTS.append(0.3)
TABLE = {name: (place, np.float64(place) / 2) for place, name in enumerate(["down", "up"])}
def scaled(value, by=RADIUS):
    return by * GAIN * value""",
    ),
    controller("return [halved(obs[0]), 0]", "def times(k):\n    return lambda x: k * x\nhalved = times(0.5)"),
]


@pytest.mark.slow
def test_what_people_write_agrees(tmp_path):
    assert (assert_agree(IDIOMS, tmp_path) == STEPS).all()


FAILING = {
    "return [1 / float(obs[0]), 0]": 11,
    "return [min(10, 1.0 / max(0.0, abs(obs[0]))), 0]": 11,
    "return [3 % int(obs[0] * 100), 0]": 11,
    "return [math.log(abs(obs[1])), 0]": 11,
    "return [0, obs[0] / obs[1]]": 11,  # NaN
    'memory["t"] = memory.get("t", 0) + 1\nreturn [obs[memory["t"]], 0]': 3,
    'memory["x"] = float(memory.get("x", 10.0)) ** 2\nreturn [0, 0]': 8,
    'if memory.get("t"):\n    return [memory["never"], 0]\nmemory["t"] = 1\nreturn [0, 0]': 1,
    "if obs[0] != 0:\n    u = 1\nreturn [u, 0]": 11,
    "if obs[0] != 0:\n    return [1, 0]": 11,
    "return np.linalg.solve(np.diag([1, obs[0]]), obs[:2])": 11,
    "x = obs[0] or None\nreturn [x + 1, 0]": 11,
}


def test_they_fail_on_the_step_on_which_python_raises(tmp_path):
    assert assert_agree([*map(controller, FAILING)], tmp_path).tolist() == [*FAILING.values()]


@pytest.mark.parametrize(
    ("body", "line", "cause"),
    [
        ('memory.setdefault("all", []).append(obs[0])\nreturn sum(memory["all"])', 4, "without bound"),
        ('memory.setdefault("all", []).append(obs[0])\nreturn memory["all"][0]', 4, "without bound"),
        ('memory.setdefault("all", []).append(obs[0])\nreturn len(memory["all"])', 4, "without bound"),
        ("x = 1\nwith np.errstate(all='raise'):\n    x = 2\nreturn x", 4, "np.isfinite"),
        ("return np.linalg.eigvals(np.eye(2))", 3, "numpy.linalg.eigvals"),
        ("for i in range(int(obs[0])):\n    pass\nreturn 0", 3, "no small bound"),
        ("memory[int(obs[0])] = 1\nreturn 0", 3, "key must be known"),
        ("return isinstance(max(0, obs[0]), int)", 3, "depends on the path"),
        ("def f(n):\n    return f(n - 1) if n > 0 else 0\nreturn f(obs[0])", 4, "calls itself"),
        ("x = obs * 1\nview = x[:2]\nview[0] = 5\nreturn x[0]", 6, "may share its list"),
        ("rows = [[0.0] * 2] * 2\nrows[0][0] = 1.0\nreturn rows[1][0]", 4, "np.array for a table"),
        ("x = np.array([0, 0])\nx[0] = obs[0]\nreturn x[0]", 4, "drop the fraction"),
        ("x = np.array([max(0, obs[0]), 0])\nx[1] = 0.5\nreturn x[1]", 4, "may hold whole numbers"),
        ("x = np.array([1, 0]) if obs[0] > 0 else np.ones(2)\nx[:1] = obs[1]\nreturn x[0]", 4, "may hold whole"),
        ("k = 1\nif obs[0] > 0:\n    k = 0.5\nx = k * np.arange(9) - 1\nx += 0.5\nreturn x[1]", 7, "may hold whole"),
        ("x = np.full((2, 2), int(obs[0]) ** 2)\nx[0, 1] = 0.5\nreturn x[0, 1]", 4, "may hold whole numbers"),
        ("return np.sign(obs[0] > 0)", 3, "truth value"),
        ("return np.sign(obs > 0)[1]", 3, "truth value"),
        ("return np.sign(obs[0] > 0 or obs[1])", 3, "truth value"),
        ('s = {"n": 0}\nmemory["s"] = s\nmemory["s"]["n"] += 1\nreturn s["n"]', 4, "must be made there"),
        ("KEPT.append(1)\nreturn KEPT[-1] + len(SAME)", 3, "a second name"),
        ("x = [1.0, 2.0, 3.0]\nfor y in x:\n    x[2] = y\nreturn x[2]", 5, "changes what it goes through"),
        ("M = np.eye(2)\nM[0], M[1] = M[1], M[0]\nreturn M[1, 0]", 4, "copy it first"),
        ("M = np.eye(2)\nrow = M.T[0]\nM[0, 0] = 7.0\nreturn row[0]", 6, "may share its list"),
        ("x = obs * 1\nrow = x.reshape(2, 2)[0]\nrow[0] = 7.0\nreturn x[0]", 6, "may share its list"),
        ("x = [0.0]\ny = list((x, x))\nx[0] = 3.0\nreturn y[1][0]", 5, "a list within a list"),
        ("fs = [lambda x: k * x for k in (1, 2, 3)]\nreturn fs[0](0.1)", 3, "last value"),
        ("t = 0.0\nfor y in (v for v in obs if v > t):\n    t = y\nreturn t", 4, "item by item"),
        ("x = [1.0]\nx.extend(x[-1] + v for v in obs)\nreturn x[-1]", 4, "item by item"),
        ('x = memory.setdefault("x", np.array(0.0))\nx += obs[0]\nreturn x', 4, "no dimensions"),
        ("return [1, 2]", 3, "fails on every first step"),
    ],
)
def test_what_the_ir_cannot_hold_is_refused_with_its_line(body, line, cause):
    with pytest.raises(NotCompilable, match=cause) as refusal:
        lower(controller(body, "import numpy as np; KEPT = SAME = []"), 4, 1)
    assert refusal.value.line == line


def test_a_structure_is_compiled_once_unless_a_constant_gives_a_size():
    body = 'line = memory["line"] = memory.get("line", [0.0] * int(DELAY))[1:] + [obs[0]]\nreturn [KP * line[0], DELAY]'
    codes = [
        code_of(program_policy(controller(body, f"KP = {gain}\nDELAY = {delay}"), OBSERVATION, ACTION))
        for gain, delay in [(1.0, 3.2), (2.0, 3.2), (3.0, 3.9), (1.0, 4.1)]
    ]
    assert codes[0] is codes[1] is codes[2] is not codes[3]


DESIGNED = controller(
    "return [KI * obs[0] + K[0], TAU]",
    "KP, TI = 2.0, 4.0\nTAU = 3.0\nKI = KP / TI\nK = np.exp(-np.arange(1, 3) / TAU)",
)


def test_only_the_values_of_the_top_level_reach_the_c():
    code = CText(lowered(program_policy(DESIGNED, OBSERVATION, ACTION)), "double")
    assert "exp" not in "".join(code.body)
    assert f"{np.exp(-1 / 3)}" in "".join(code.fixed) and "TAU" in "".join(code.fixed)


def test_retuned_constants_that_feed_the_top_level_reuse_the_machine_code():
    first, second = (program_policy(DESIGNED.replace("3.0", tau), OBSERVATION, ACTION) for tau in ("3.0", "7.0"))
    assert code_of(first) is code_of(second)
    np.testing.assert_allclose(in_numba(second), in_python(second))


def test_an_exported_file_runs_its_top_level():
    source = controller(
        "return K * obs[:2]", "from scipy.linalg import expm\nK = expm(np.diag([1.0, 2.0])).sum(axis=0)"
    )
    exec(policy_source(program_policy(source, OBSERVATION, ACTION)), names := {})
    np.testing.assert_allclose(names["act"](np.ones(4)), np.exp([1, 2]))


@pytest.mark.parametrize(
    ("top", "error", "cause"),
    [
        ("while True:\n    K = 1", AlwaysFails, "line 2.*100,000 loop passes"),
        ("from scipy import linalg\nK = linalg.expm(np.eye(101))", AlwaysFails, "line 3.*keep lists, arrays"),
        ("K = np.linalg.inv(np.zeros((2, 2)))", AlwaysFails, "LinAlgError"),
        ("K = np.zeros(20_000)", NotCompilable, "over 10,000 numbers"),
    ],
)
def test_the_top_level_is_guarded(top, error, cause):
    with pytest.raises(error, match=cause):
        lower(controller("return K", f"import numpy as np\n{top}"), 4, 1)


def test_a_costly_step_is_refused_with_its_line():
    body = "x = obs[0]\nM = np.outer(np.arange({}), np.ones({})) * x\nM = M @ M.T\nreturn M.sum()"
    require_fit_for_c(controller(body.format(8, 8), "import numpy as np"), 4, 1, [])
    with pytest.raises(OutsideSubset, match=r"line 5: a step takes about \d+,\d+ operations"):
        require_fit_for_c(controller(body.format(21, 21), "import numpy as np"), 4, 1, [])
