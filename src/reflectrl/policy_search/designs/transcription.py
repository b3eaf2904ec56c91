"""Write a linear policy, a network or a table as a readable program, with a named constant for each row of weights."""

import numpy as np

from reflectrl.policies.linear import LEAK, LinearForm
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import program_policy
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.designs.writer import Writer, minus


def as_program(policy: Policy) -> Policy:
    """Return a program that acts as the policy does. Raises `OutsideSubset` if it would be too long."""
    form = policy.form
    writer = Writer(form.observation, form.action, {})
    if isinstance(form, TableForm):
        entries = _table(form, policy.params, writer)
    elif isinstance(form, LinearForm):
        entries = _network(form, policy.params, writer)
    else:
        return policy
    return program_policy(writer.program(entries), form.observation, form.action)


def _table(form: TableForm, params: np.ndarray, writer: Writer) -> list[str]:
    """Write the table's lookup, and return an expression for each entry of the action."""
    layout = form.observation
    places = [minus(writer.reading(index), low) for index, low in enumerate(layout.low)]
    terms = [
        place if stride == 1 else f"{stride} * {place}" for place, stride in zip(places, layout.strides, strict=True)
    ]
    state = writer.variable("state", "state", f"@ = int({' + '.join(terms)})")
    actions = np.array([form.action.values_at(entry - form.choices.start) for entry in params], int)
    entries = []
    for command, column in zip(writer.commands, actions.T, strict=True):
        table = writer.variable(command, command.upper() + "_BY_STATE")
        writer.constants.append(f"{table} = {column.tolist()}")
        entries.append(f"{table}[{state}]")
    return entries


def _network(form: LinearForm, params: np.ndarray, writer: Writer) -> list[str]:
    """Write a line for each hidden unit and output, and return an expression for each entry of the action."""
    inputs = []
    for index, width in enumerate(form.feature_widths):
        reading, low = writer.reading(index), int(form.observation.low[index]) if form.one_hot[index] else 0
        inputs += [f"({reading} == {low + place})" for place in range(width)] if form.one_hot[index] else [reading]

    def unit(preferred: str, weights: np.ndarray, values: list[str]) -> str:
        """Write one weighted sum, whose last weight is the bias, and return its name."""
        name = writer.variable((preferred, len(writer.lines)), f"{preferred}_weights".upper())
        writer.constants.append(f"{name} = {[float(f'{weight:.9g}') for weight in weights]}")
        total = " + ".join(
            [*(f"{name}[{place}] * {value}" for place, value in enumerate(values)), f"{name}[{len(values)}]"]
        )
        return writer.variable((preferred, len(writer.lines), "value"), preferred, f"@ = {total}")

    layers = form.layers(params)
    hidden = np.vstack([layers.hidden_weights, layers.hidden_bias]).T
    units = [unit(f"h{place}", weights, inputs) for place, weights in enumerate(hidden)]
    inputs += [f"max({each}, {LEAK} * {each})" for each in units]
    rows = iter(np.vstack([layers.weights, layers.output_weights, layers.bias]).T)
    entries = []
    for command, kind, width, low in zip(
        writer.commands, form.action.kinds, form.output_widths, form.action.low, strict=True
    ):
        if kind == "discrete":
            scores = [unit(f"score{int(low) + place}", next(rows), inputs) for place in range(width)]
            best = writer.variable(
                (command, "best"), "best", f"@ = max({', '.join([*scores, scores[0]][: max(width, 2)])})"
            )
            tests = [f"{int(low) + place} if {score} == {best} else " for place, score in enumerate(scores[:-1])]
            entries.append(f"{''.join(tests)}{int(low) + width - 1}")
        else:
            value = unit(f"{command}_command", next(rows), inputs)
            entries.append(f"1 if {value} > 0 else 0" if kind == "binary" else value)
    return entries
