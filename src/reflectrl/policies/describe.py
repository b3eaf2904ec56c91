"""A policy in words, generated from its spaces: its form for a model, its numbers for a person."""

import numpy as np

from reflectrl.policies.policy import LEAK, Policy, PolicyForm
from reflectrl.tasks.spaces import Layout


def feature_names(form: PolicyForm) -> list[str]:
    layout = form.observation
    return [
        f"({name} is {_value_name(layout, layout.low[entry] + offset)})" if form.one_hot[entry] else name
        for entry, name in enumerate(layout.names)
        for offset in range(form.feature_widths[entry])
    ]


def output_names(form: PolicyForm) -> list[str]:
    layout = form.action
    if layout.choice_names:
        return [f"score({name})" for name in layout.choice_names]
    return [
        f"score({name}={layout.low[entry] + offset:g})" if layout.kinds[entry] == "discrete" else name
        for entry, name in enumerate(layout.names)
        for offset in range(form.output_widths[entry])
    ]


def element_name(layout: Layout, index: int) -> str:
    """One element of a finite space, such as `x=1 y=2` or `push_left`."""
    if layout.choice_names:
        return layout.choice_names[index]
    return " ".join(f"{name}={value:g}" for name, value in zip(layout.names, layout.values_at(index), strict=True))


def describe_form(form: PolicyForm) -> str:
    """What each parameter does, for a prompt."""
    if form.kind == "table":
        return _describe_table(form)
    bounds = zip(form.observation.names, form.observation.low, form.observation.high, strict=True)
    observation = ", ".join(name + _range(low, high) for name, low, high in bounds)
    places = form.layers(np.arange(form.size))
    symbols = type(places)(*(np.char.mod("params[%d]", array) for array in places))
    return "\n".join(
        [
            f"Observation: {observation}.",
            f"The policy is {'linear' if form.kind == 'linear' else 'a small network'}, with {form.size} parameters:",
            *_equations(form, symbols),
            _action_rule(form),
        ]
    )


def describe_policy(policy: Policy) -> str:
    """The policy as a labelled formula or table, to four significant digits."""
    form = policy.form
    if form.kind == "table":
        return "\n".join(
            f"{element_name(form.observation, state)} -> {element_name(form.action, entry - form.choices.start)}"
            for state, entry in enumerate(policy.params)
        )
    numbers = type(policy.layers)(*(np.char.mod("%.4g", array) for array in policy.layers))
    return "\n".join([*_equations(form, numbers), _action_rule(form)]).replace("+ -", "- ")


def _equations(form: PolicyForm, terms: tuple[np.ndarray, ...]) -> list[str]:
    weights, bias, hidden_weights, hidden_bias, output_weights = terms
    features, units = feature_names(form), [f"h{unit}" for unit in range(form.hidden)]

    def products(column: np.ndarray, names: list[str]) -> list[str]:
        return [f"{factor}*{name}" for factor, name in zip(column, names, strict=True) if factor not in ("0", "-0")]

    hidden = [
        f"{name} = leaky_relu({' + '.join([*products(hidden_weights[:, unit], features), hidden_bias[unit]])})"
        for unit, name in enumerate(units)
    ]
    outputs = [
        f"{name} = "
        + " + ".join([*products(weights[:, place], features), *products(output_weights[:, place], units), bias[place]])
        for place, name in enumerate(output_names(form))
    ]
    return hidden + outputs


def _action_rule(form: PolicyForm) -> str:
    action, rules = form.action, []
    if form.hidden:
        rules.append(f"leaky_relu(z) is max(z, {LEAK}*z).")
    if "discrete" in action.kinds:
        rules.append("The choice with the highest score is taken.")
    if "binary" in action.kinds:
        rules.append("A switch is on where its output is above 0.")
    ranges: dict[str, list[str]] = {}
    for name, kind, low, high in zip(action.names, action.kinds, action.low, action.high, strict=True):
        if kind == "box" and _range(low, high):
            ranges.setdefault(_range(low, high), []).append(name)
    rules += [f"Clipped to{limits}: {', '.join(names)}." for limits, names in ranges.items()]
    return " ".join(rules)


def _describe_table(form: PolicyForm) -> str:
    state = " + ".join(
        _index_term(name, low, stride)
        for name, low, stride in zip(
            form.observation.names, form.observation.low, form.observation.strides, strict=True
        )
    )
    actions = ", ".join(f"{entry} ({element_name(form.action, place)})" for place, entry in enumerate(form.choices))
    return (
        f"The policy is a table with {form.size} entries: params[i] is the action taken where i = {state}.\n"
        f"Actions: {actions}."
    )


def _index_term(name: str, low: float, stride: int) -> str:
    term = f"({name} {'-' if low > 0 else '+'} {abs(low):g})" if low else name
    return term if stride == 1 else f"{stride}*{term}"


def _value_name(layout: Layout, value: float) -> str:
    return layout.choice_names[int(value - layout.low[0])] if layout.choice_names else f"{value:g}"


def _range(low: float, high: float) -> str:
    return f" [{low:.3g}, {high:.3g}]" if np.isfinite(low) or np.isfinite(high) else ""
