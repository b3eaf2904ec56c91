"""The kinds of policy by name, and which of them suits a task's spaces."""

from typing import Any

import numpy as np

from reflectrl.base.errors import InputError
from reflectrl.policies.linear import LinearForm, MlpForm
from reflectrl.policies.policy import ActionRange, Policy, PolicyForm
from reflectrl.policies.program import ProgramForm
from reflectrl.policies.table import TableForm
from reflectrl.programs.subset import CONTROLLER
from reflectrl.tasks.spaces import Layout

MAX_TABLE_CELLS = 1_000_000  # states times actions
MAX_DEFAULT_TABLE_STATES = 5000
MAX_PARAMS = 100_000


def choose_form(observation: Layout, action: Layout, kind: str | None = None, hidden: int = 8) -> PolicyForm:
    """The form of this kind; by default a table for small finite spaces and linear otherwise. A program idles."""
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
    if stored["kind"] == ProgramForm.kind:
        return ProgramForm.from_json(stored, observation, action)
    return choose_form(observation, action, stored["kind"], int(stored["hidden"]))


def idle_policy(observation: Layout, action: Layout) -> Policy:
    """The linear policy that does nothing: see `ActionRange`."""
    return idle_like(LinearForm(observation, action))


def idle_like(form: PolicyForm) -> Policy:
    """The policy of this form's kind that does nothing."""
    if isinstance(form, TableForm):
        return Policy(form, np.full(form.size, form.choices.start))
    if not isinstance(form, LinearForm):
        return Policy(choose_form(form.observation, form.action, ProgramForm.kind), np.zeros(0))
    params = np.zeros(form.size)
    box_outputs = np.where(form.action.counts, 0.0, form.action_range.idle)
    form.layers(params).bias[:] = np.repeat(box_outputs, form.output_widths)
    return Policy(form, params)
