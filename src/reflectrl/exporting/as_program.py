"""Every kind of policy as a program in the subset, and so as the IR."""

from dataclasses import replace

from reflectrl.base.errors import InputError
from reflectrl.compiler.clocks import Clocks
from reflectrl.compiler.ir import Program
from reflectrl.compiler.lowering.program import lower
from reflectrl.policies.linear import LEAK, LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.programs.subset import OutsideSubset, check

MAX_PASSES = 10**9  # the sizes of these policies are limited already


def lowered(policy: Policy) -> Program:
    form, sizes = policy.form, (policy.form.observation.size, policy.form.action.size)
    if not isinstance(form, ProgramForm):
        lines = _network(form, policy) if isinstance(form, LinearForm) else _table(policy)
        return lower("\n".join(["import numpy as np", *lines]), *sizes, max_passes=MAX_PASSES)
    try:
        check(form.source)
        program = lower(form.template, *sizes, form.values(policy.params))
        Clocks(program).require_lasting()
        return replace(program, reading_tests=policy.reading_tests)
    except OutsideSubset as error:
        quoted = f"\n    {form.source.splitlines()[error.line - 1].strip()[:100]}" if error.line else ""
        raise InputError(
            f"{form.file or 'The program'} cannot become C: {error}.{quoted}\n"
            "Rewrite that and export the file with --task, or export the program as .py."
        ) from None


def _network(form: LinearForm, policy: Policy) -> list[str]:
    arrays = {name: array for name, array in form.layers(policy.params)._asdict().items() if array.size}
    body, inputs = [], "obs"
    if any(form.one_hot):
        arrays |= zip(("entry", "value", "one_hot"), form.feature_sources, strict=True)
        body, inputs = ["features = np.where(ONE_HOT, obs[ENTRY] == VALUE, obs[ENTRY])"], "features"
    body.append(f"y = {inputs} @ WEIGHTS + BIAS")
    if form.hidden:
        body.append(f"hidden = {inputs} @ HIDDEN_WEIGHTS + HIDDEN_BIAS")
        body.append(f"y += np.maximum(hidden, {LEAK} * hidden) @ OUTPUT_WEIGHTS")
    if "discrete" in form.action.kinds:
        body.append("scores = np.where(y == y, y, -np.inf)")  # NaN loses
    body.append(f"return [{', '.join(form.entry_expressions())}]" if any(form.action.counts) else "return y")
    return [*(f"{name.upper()} = np.array({array.tolist()})" for name, array in arrays.items()), *_act(body)]


def _table(policy: Policy) -> list[str]:
    observation, action, first = policy.form.observation, policy.form.action, (policy.form.choices or [0])[0]
    entries = list(enumerate(zip(observation.low, observation.high, observation.strides, strict=True)))
    body = [f"assert {low} <= obs[{place}] <= {high}" for place, (low, high, _) in entries]
    terms = [f"{stride} * int(obs[{place}] - {low})" for place, (low, _, stride) in entries]
    body.append(f"choice = TABLE[{' + '.join(terms)}] - {first}")
    digits = zip(action.strides, action.counts, action.low, strict=True)
    body.append(f"return [{', '.join(f'choice // {stride} % {count} + {low:.0f}' for stride, count, low in digits)}]")
    return [f"TABLE = {policy.params.tolist()}", *_act(body)]


def _act(body: list[str]) -> list[str]:
    return ["def act(obs, memory):", *(f"    {line}" for line in body)]
