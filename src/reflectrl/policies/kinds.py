"""Choose a kind of policy by its name or from a task's spaces, and make the idle policy of each kind."""

from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.linear import LinearForm, MlpForm
from reflectrl.policies.policy import ActionRange, Policy, PolicyForm
from reflectrl.policies.program import ProgramForm
from reflectrl.policies.table import TableForm
from reflectrl.programs.subset import CONTROLLER
from reflectrl.tasks.spaces import Layout

MAX_TABLE_CELLS = 1_000_000  # the most states times actions
MAX_DEFAULT_TABLE_STATES = 5000
MAX_PARAMS = 100_000


def choose_form(observation: Layout, action: Layout, kind: str | None = None, hidden: int = 8) -> PolicyForm:
    """Return the form of this kind. The default is a table for small finite spaces, and otherwise linear.

    For the kind `program`, the form returns the idle action. Raises InputError if the form would be too large.
    """
    if kind == ProgramForm.kind:
        return ProgramForm(observation, action, f"{CONTROLLER}:\n    return {ActionRange.of(action).idle.tolist()}\n")
    table_fits = 0 < observation.combinations * action.combinations <= MAX_TABLE_CELLS
    if kind == "table" and not table_fits:
        raise InputError(
            f"A table needs discrete observations and actions, with at most {MAX_TABLE_CELLS:,} pairs of them. "
            "Use --policy linear or mlp."
        )
    kind = kind or ("table" if table_fits and observation.combinations <= MAX_DEFAULT_TABLE_STATES else "linear")
    forms = (LinearForm(observation, action), MlpForm(observation, action, hidden), TableForm(observation, action))
    form = {form.kind: form for form in forms}[kind]
    if form.size > MAX_PARAMS:
        raise InputError(
            f"This {kind} policy would have {form.size:,} parameters; the limit is {MAX_PARAMS:,}. "
            "Reduce the observation or the action with a wrapper."
        )
    return form


def form_from_json(stored: dict[str, Any], observation: Layout, action: Layout) -> PolicyForm:
    """Return the form that `PolicyForm.to_json` stored."""
    if stored["kind"] == ProgramForm.kind:
        return ProgramForm.from_json(stored, observation, action)
    return choose_form(observation, action, stored["kind"], int(stored["hidden"]))


def idle_policy(observation: Layout, action: Layout) -> Policy:
    """Return the linear policy that always takes the idle action, which `ActionRange` defines."""
    return idle_like(LinearForm(observation, action))


def idle_like(form: PolicyForm) -> Policy:
    """Return the policy of this form's kind that always takes the idle action."""
    if isinstance(form, TableForm):
        return Policy(form, np.full(form.size, form.choices.start))
    if not isinstance(form, LinearForm):
        return Policy(choose_form(form.observation, form.action, ProgramForm.kind), np.zeros(0))
    params = np.zeros(form.size)
    box_outputs = np.where(form.action.counts, 0.0, form.action_range.idle)
    form.layers(params).bias[:] = np.repeat(box_outputs, form.output_widths)
    return Policy(form, params)
