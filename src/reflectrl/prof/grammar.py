"""A small language of rewards, in which every sentence is a valid program.

A sentence is one `return` line: a constant, then up to four weighted terms of one variable each. The embedded
model is held to it, and `--model none` draws from it at random.
"""

import builtins
import json
import keyword
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reflectrl.base.csv_files import plain_name
from reflectrl.prof.reward_code import SIGNATURE

MAX_TERMS = 4
CONSTANTS = ("0.0", "0.5", "1.0", "2.0", "5.0", "10.0")
WEIGHTS = ("0.001", "0.01", "0.1", "0.5", "1.0", "2.0", "5.0", "10.0")
# A variable may be pushed up or down, or held near zero or near the expert's value. No term rewards straying.
SHAPES = (("+", "{x}"), ("-", "{x}"), ("-", "{x} ** 2"), ("-", "({x} - {typical}) ** 2"))
_TAKEN = {"obs", "action", "next_obs", "reward", "np", "math", *dir(builtins), *keyword.kwlist}


@dataclass(frozen=True)
class Variable:
    """One entry of the observation or the action, with what the logs say of it."""

    name: str
    group: str  # obs or action
    index: int
    low: float  # the variable's low end in the data
    high: float
    typical: float  # the expert's median

    @property
    def terms(self) -> list[tuple[str, str]]:
        """The sign and the feature of each term in which the variable may appear."""
        typical = np.format_float_positional(self.typical, 3, fractional=False, trim="0")
        shapes = SHAPES if self.typical else SHAPES[:-1]
        return [(sign, shape.format(x=self.name, typical=typical).replace("- -", "+ ")) for sign, shape in shapes]


def identifiers(names: Sequence[str], fallbacks: Sequence[str]) -> list[str]:
    """Return the user's names as distinct Python names, so that no text of theirs becomes code."""
    chosen: list[str] = []
    for name, fallback in zip(names, fallbacks, strict=True):
        plain = plain_name(name)
        usable = re.fullmatch(r"[a-z]\w{0,60}", plain, re.ASCII) and plain not in {*_TAKEN, *chosen, *fallbacks}
        chosen.append(plain if usable else fallback)
    return chosen


class Grammar:
    """The sentences over these variables. A variable that never changes in the logs is left out."""

    def __init__(self, variables: Sequence[Variable]) -> None:
        self.variables = [variable for variable in variables if variable.low < variable.high]

    def lark(self) -> str:
        """Return the grammar in llguidance's Lark dialect."""
        terms = [term for variable in self.variables for term in variable.terms]
        rules = {
            "CONSTANT": CONSTANTS,
            "WEIGHT": WEIGHTS,
            "GAIN": [feature for sign, feature in terms if sign == "+"],
            "COST": [feature for sign, feature in terms if sign == "-"],
        }
        return "\n".join(
            [
                "start: LINE",
                f'LINE: "return " CONSTANT TERM{{1,{MAX_TERMS}}}',
                'TERM: " + " WEIGHT " * " GAIN | " - " WEIGHT " * " COST',
                *(f"{name}: {' | '.join(map(json.dumps, choices))}" for name, choices in rules.items()),
            ]
        )

    def draw(self, generator: np.random.Generator) -> str:
        """Return a random sentence, with every choice uniform."""
        line = f"return {generator.choice(CONSTANTS)}"
        for _ in range(generator.integers(1, MAX_TERMS + 1)):
            sign, feature = generator.choice(self.variables[generator.integers(len(self.variables))].terms)
            line += f" {sign} {generator.choice(WEIGHTS)} * {feature}"
        return line

    def program(self, sentence: str) -> str:
        """Return the reward function for a sentence. Only a variable's first term is kept, so none can cancel."""
        constant, *parts = re.split(r" (?=[-+] [\d.]+ \* )", sentence.removeprefix("return "))
        bindings, terms = [], []
        for part in parts:
            for variable in self.variables:
                source = "next_obs" if variable.group == "obs" else "action"
                binding = f"    {variable.name} = {source}[{variable.index}]"
                if re.search(rf"\b{variable.name}\b", part) and binding not in bindings:
                    bindings.append(binding)
                    terms.append(f"        {part}")
        return "\n".join([f"{SIGNATURE}:", *bindings, "    return (", f"        {constant}", *terms, "    )", ""])


def sentence_of(program: str) -> str:
    """Return the sentence of a program that `Grammar.program` wrote, even after its constants were tuned."""
    return "return " + " ".join(program.partition("return (")[2].split()[:-1])
