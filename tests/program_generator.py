"""Random controllers, built from what people and models write. Each reads four numbers and returns two."""

import random

PREAMBLE = """import math
from collections import deque

import numpy as np

KP = {:.3f}
KI = {:.3f}
K = [{:.2f}, {:.2f}, {:.2f}, {:.2f}]
N = {}  # in [1, 6]
DT = 0.1  # fixed
soft = lambda x, width=1.0: x / (width + abs(x))


def clamp(x, low, high):
    if x < low:
        return low
    if x > high:
        return high
    return x


def first_above(values, level):
    for place, value in enumerate(values):
        if value > level:
            return place
    return -1


def act(obs, memory):
    a, b, c, d = {}
    n, v = 0, obs[:3]
"""
# Each letter in braces is drawn anew: a real, a whole number, a test, three numbers as an array, or statements.
# The sign of a zero may differ in the IR, so atan2 and copysign are kept off it.
GRAMMAR = {
    "r": [
        "({r} + {r})", "({r} - {r})", "({r} * {r})", "({r} / {r})", "({r} % {r})", "({r} // 0.1)", "(-{r})",
        "({r} ** 2)", "(abs({r}) ** 0.5)", "min({r}, {r})", "max({r}, {r}, {i})", "abs({r})", "round({r}, 1)",
        "float({i})", "({r} if {t} else {r})", "({r} or {r})", "math.sin({r})", "math.atan2({r} + 0.25, {r})",
        "math.exp(-abs({r}))", "math.sqrt({r} + 4)", "math.log(1 + abs({r}))", "math.copysign({r}, {r} + 0.25)",
        "clamp({r}, -1, {r})", "soft({r})", "soft({r}, width=2)", "np.clip({r}, -KP, KP)", "np.sign({r})",
        "np.dot(K, obs)", "({v} @ {v})", "sum({v})", "{v}.mean()", "max({v})", "np.min({v})", "{v}[{i} % 3]",
        "K[{i} % 4]", "obs[{i} % 5 - 3]", "sum(k * x for k, x in zip(K, obs))", "np.linalg.norm({v})",
        "sum([x for x in obs if x > {r}])", "np.interp({r}, [-1, 0, 2], [1, 3, 0])", "sorted(obs)[1]",
        'memory.get("sum", 0.0)', 'memory.get("last", {r})', "(0.5, 2.0, -1.0)[{i} % 3]",
    ],
    "i": [
        "({i} + {i})", "({i} - {i})", "({i} * {i})", "({i} // {i})", "({i} % {i})", "({i} // -3)", "({i} % 4)",
        "int(soft({r}) * 9)", "round(clamp({r}, -9, 9) * 2)", "math.floor(4 * math.tanh({r}))", "int({t})",
        "min({i}, {i})", "abs({i})", "int(np.argmax({v}))", "first_above({v}, {r})", "({i} if {t} else {i})",
    ],
    "t": [
        "({r} < {r})", "({r} >= {r})", "({i} == {i})", "({i} != {i})", "({r} < {r} <= {r})", "({t} and {t})",
        "({t} or {t})", "(not {t})", "({i} in (0, 2))", "any(x > {r} for x in {v})", "({v} > {r}).all()",
    ],
    "v": [
        "({v} + {v})", "({v} * {r})", "({r} - {v})", "np.tanh({v})", "np.exp(-np.abs({v}))", "np.sign({v})",
        "np.clip({v}, -1, 1)", "np.where({v} > {r}, {v}, {r})", "np.array([{r}, {r}, {r}], dtype=float)",
        "{v}[::-1]", "np.maximum({v}, {r})", "np.roll({v}, {i})", "np.array([x * {r} for x in {v}], float)",
    ],
    "s": [
        "a = {r}", "b += {r}", "c, d = d, {r}", "n = {i}", "v = {v} * 1.0", "v = v + {r}\nv[{i} % 3] = {r}",
        "if {t}:\n{S}", "if {t}:\n{S}\nelse:\n{S}", "if {t}:\n{S}\nelif {t}:\n    return [{r}, {i}]",
        "for j in range(N):\n    b += j * {r}", "for x in obs:\n    if x > {r}:\n        break\n{S}",
        "for j in range(1, 7, 2):\n    if {t}:\n        continue\n    a += K[j % 4]",
        "c = clamp(c, -20, 20)\nwhile c > math.pi:\n    c -= 2 * math.pi",
        'memory["sum"] = clamp(memory.get("sum", 0.0) + KI * {r}, -5, 5)',
        'memory["steps"] = memory.get("steps", 0) + 1\nn = memory["steps"] % 5',
        'a, memory["last"] = {r} - memory.get("last", a), soft({r})',
        'old = memory.get("old")\nif old is not None:\n    d = ({r} - old) / DT\nmemory["old"] = None if {t} else b',
        'line = memory.setdefault("line", [0.0] * N)\nline.append({r})\nb = line.pop(0)',
        'memory["shift"] = memory.get("shift", [0.0] * 6)[1:] + [{r}]\nc = memory["shift"][{i} % 6]',
        'seen = memory.get("seen", [])\nseen.append({r})\nmemory["seen"] = seen[-N:]\na = sum(seen) / len(seen)',
        'if "ring" not in memory:\n    memory["ring"] = deque(maxlen=3)\nmemory["ring"].append({r})\n'
        'd = memory["ring"][0]',
        'mode = memory.setdefault("mode", "rest")\nif mode == "rest" and {t}:\n    memory["mode"] = "run"\n'
        'elif mode != "rest":\n    a = {r}',
        'memory["filter"] = 0.8 * memory.get("filter", np.zeros(3)) + 0.2 * np.tanh({v})\nv = memory["filter"] + 0',
        'past = memory.setdefault("past", [])\npast.append({r})\nif len(past) > N:\n    b = past[-N - 1]',
        'if {t}:\n    memory.pop("sum", None)',
    ],
}  # fmt: skip
LEAVES = {
    "r": ["a", "b", "c", "d", "a", "b", "KP", "KI", "K[1]", "DT", "obs[-1]", "0.5", "2.5", "-1.5"],
    "i": ["n", "N", "1", "2", "3", "-2", 'memory.get("steps", 0)'],
    "t": ["(a > 0)", "(b < c)", "(not memory)", '("sum" in memory)', "(n > 1)"],
    "v": ["v", "obs[1:]", "np.arange(3)", "np.zeros(3)", "np.array(K[:3])"],
    "s": ["a = {r}", "b -= {r}", "n = {i}"],
}


class Draws:
    def __init__(self, chance, depth):
        self.chance, self.depth = chance, depth

    def __getitem__(self, symbol):
        if symbol == "S":
            return "\n".join(f"    {line}" for line in self["s"].split("\n"))
        is_leaf = self.depth <= 0 or (symbol != "s" and self.chance.random() < 0.4)
        rule = self.chance.choice((LEAVES if is_leaf else GRAMMAR)[symbol])
        return rule.format_map(Draws(self.chance, self.depth - 1))


def random_program(seed):
    chance = random.Random(seed)
    draws, constants = Draws(chance, 3), [chance.uniform(-2, 2) for _ in range(6)]
    unpacked = chance.choice(["obs", "obs.tolist()"])  # NumPy's numbers, or Python's, which raise
    body = [draws["S"] for _ in range(chance.randint(1, 4))]
    result = "    return [a + b + {r}, c - d + n + v[1]]\n".format_map(draws)
    return PREAMBLE.format(*constants, chance.randint(1, 6), unpacked) + "\n".join([*body, result])
