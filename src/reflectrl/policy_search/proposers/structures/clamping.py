"""A program with a bound on a set point, which is the simplest reference governor, or with one on a command.

Under a limit these often cost least, since the loop keeps its gains and only stops asking for what it may not have.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policy_search.proposers.structures.evidence import Evidence
from reflectrl.policy_search.proposers.structures.structure import Structure
from reflectrl.policy_search.proposers.structures.writer import Writer, rounded
from reflectrl.programs.constants import find_constants
from reflectrl.programs.subset import OutsideSubset

CUT_OFF = 0.25  # the share of a set point's values that a bound first cuts off


def clamped(evidence: Evidence, policy: Policy) -> Iterator[tuple[Policy, str]]:
    """With a ceiling, and with a floor, on each set point that varies, each with its reason."""
    source = policy.describe()
    names = [each.name for each in find_constants(source)]
    seen = np.vstack([each.observations for each in evidence.episodes])
    for index in dict.fromkeys(goal.reference for goal in evidence.goals):
        if index is None or not (spread := np.ptp(seen[:, index])):
            continue
        for function, word, quantile in ("min", "ceiling", 1 - CUT_OFF), ("max", "floor", CUT_OFF):
            writer = Writer(evidence.observation, evidence.action, {})
            level = rounded(np.quantile(seen[:, index], quantile), spread)
            name = writer.position(word, f"{writer.stem(index)}_{word}", level, spread / 2)
            reason = f"Now with a {word} on {evidence.observation.names[index]}."
            if name in names:  # it has that bound, but the tuner may have moved it out of use
                yield Policy(policy.form, np.where(np.array(names) == name, level, policy.params)), reason
                continue
            with suppress(OutsideSubset):
                text = _with_opening(source, writer.constants[0], f"@[{index}] = {function}(@[{index}], {name})")
                yield program_policy(text, evidence.observation, evidence.action), reason


def narrowed(structure: Structure, index: int, level: float) -> Iterator[Structure]:
    """With one command held below this level, and with it held above."""
    actuator = structure.actuators[index]
    if actuator.low < level < actuator.high and not actuator.choices:
        for bounded in replace(actuator, high=level), replace(actuator, low=level):
            yield replace(
                structure, actuators=tuple(bounded if one == actuator else one for one in structure.actuators)
            )


def _with_opening(source: str, constant: str, statement: str) -> str:
    """With one more constant, and a first statement of `act` in which `@` stands for the observation."""
    body, lines = ast.parse(source).body, source.split("\n")
    for place, act in enumerate(body):
        if isinstance(act, ast.FunctionDef) and act.name == "act" and act.args.args:
            first = act.body[1 if ast.get_docstring(act) and act.body[1:] else 0]
            line, opening = lines[first.lineno - 1], statement.replace("@", act.args.args[0].arg)
            before, rest = line[: first.col_offset], line[first.col_offset :]
            lines[first.lineno - 1] = before + opening + (f"\n{before}" if before.isspace() else "; ") + rest
            lines.insert((body[place - 1].end_lineno or 0) if place else 0, constant)
            break
    return "\n".join(lines)
