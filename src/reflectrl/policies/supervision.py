"""Put a policy under the runtime's `Supervisor`: in this process, or as text for a Python without reflectrl."""

import ast
import textwrap
from functools import cache, partial
from importlib.resources import files
from typing import TYPE_CHECKING, Any

import numpy as np

from reflectrl.policies.fail_safe import NO_BOUND
from reflectrl.programs.runtime.bad_readings import answer_bad_reading
from reflectrl.programs.runtime.snapshots import snapshot
from reflectrl.programs.runtime.supervisor import Supervisor

if TYPE_CHECKING:
    from reflectrl.policies.policy import Policy


def arrays_of(policy: "Policy") -> dict[str, list[Any]]:
    """Return the arrays that a supervisor needs, in Python and in C."""
    form, fail_safe = policy.form, policy.fail_safe
    low, high = form.observation.low, form.observation.high
    nearest = np.clip(0.0, low, high)
    return {
        "low": form.action_range.low.tolist(),
        "high": form.action_range.high.tolist(),
        "is_smooth": [not part.is_whole for part in form.action.parts for _ in range(part.size)],
        "safe": list(fail_safe.values),
        **{name: list(getattr(fail_safe, name)) for name in NO_BOUND},
        "codes": list(fail_safe.codes) * fail_safe.has_codes,
        "middle": np.where(np.isfinite(high - low), [low, high], nearest).mean(axis=0).tolist(),
        "is_free": policy.reading_tests.is_free,
        "levels": policy.reading_tests.levels,
    }


def _tests_of(policy: "Policy") -> dict[str, Any]:
    tests = policy.reading_tests
    return {"caught": tests.caught, "inside": tests.inside, "latches": tests.latches}


def supervised(policy: "Policy", step: Any) -> Supervisor:
    """Return the policy's supervisor around this step."""
    answer = partial(answer_bad_reading, **_tests_of(policy)) if policy.reading_tests.has_any else None
    return Supervisor(
        step, policy.fail_safe.hold, snapshot if policy.form.has_memory else None, answer, **arrays_of(policy)
    )


def supervisor_text(policy: "Policy") -> str:
    """Return the text of `_supervised(step)`, which does what `supervised` does.

    All that it needs is nested in it, so that no name can clash with a program's.
    """
    has_memory, has_tests = policy.form.has_memory, policy.reading_tests.has_any
    needed = ("snapshots",) * has_memory + ("bad_readings",) * has_tests + ("supervisor",)
    tests = ", ".join(f"{name}={value!r}" for name, value in _tests_of(policy).items())
    stored = policy.fail_safe.to_json()
    arrays = {name: repr(value) for name, value in arrays_of(policy).items()}
    arrays |= {"safe": 'fail_safe["values"]', "codes": 'fail_safe.get("codes", [])'}
    for name in NO_BOUND.keys() & stored:
        arrays[name] = f'[{NO_BOUND[name]} if each is None else each for each in fail_safe["{name}"]]'
    arguments = ["step", 'fail_safe["hold"]', *["snapshot"] * has_memory]
    arguments += [f"lambda *given: answer_bad_reading(*given, {tests})"] * has_tests
    arguments += [f"{name}={text}" for name, text in arrays.items()]
    lines = [f"fail_safe = {stored}", runtime_text(needed).partition("\n")[2].rstrip(), ""]
    lines += ["inf = np.inf", "return Supervisor(", *(f"    {each}," for each in arguments), ")"]
    return "def _supervised(step):\n" + textwrap.indent("\n".join(lines).replace("\n\n\n", "\n\n"), "    ") + "\n"


@cache
def runtime_text(names: tuple[str, ...]) -> str:
    """Return these files of `programs.runtime` as one text, for a Python that does not have reflectrl.

    Their module docstrings and their imports of each other are removed, and type hints are not evaluated.
    """
    texts = (files("reflectrl.programs.runtime").joinpath(f"{name}.py").read_text("utf-8") for name in names)
    return "from __future__ import annotations\n" + "\n".join(map(_standing_alone, texts))


def _standing_alone(text: str) -> str:
    docstring, *statements = ast.parse(text).body
    lines = text.split("\n")
    imports = [each for each in statements if isinstance(each, ast.ImportFrom)]
    dropped = [each for each in imports if str(each.module).startswith(("reflectrl", "__future__"))]
    for statement in reversed([docstring, *dropped]):
        del lines[statement.lineno - 1 : statement.end_lineno]
    return "\n" + "\n".join(lines).strip() + "\n"
