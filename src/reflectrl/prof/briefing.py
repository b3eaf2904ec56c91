"""What the model is told about the task. It is made from transitions alone, so it can hold no true reward."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reflectrl.base.csv_files import distinct_names
from reflectrl.prof.data.dataset import Transitions
from reflectrl.prof.grammar import Variable, identifiers

MAX_LABEL_CHARACTERS = 80


@dataclass(frozen=True)
class Briefing:
    """The facts about the task and its logs that the prompts are filled in with."""

    description: str
    variables: Sequence[Variable]
    labels: Sequence[str]  # each variable's name, or the user's own where that name does not tell it
    observation_size: int
    action_size: int
    discrete: bool
    expert_steps: int
    data_steps: int
    terminal_share: float  # the share of the data's episodes that terminate
    ends_in_success: bool

    @property
    def labelled(self) -> list[tuple[Variable, str]]:
        """Each variable with its label."""
        return list(zip(self.variables, self.labels, strict=True))

    @property
    def glossed_names(self) -> list[str]:
        """The variables' names, each followed by the user's own name for it where that differs."""
        return [x.name if label == x.name else f"{x.name} ({label})" for x, label in self.labelled]


def make_briefing(
    description: str,
    data: Transitions,
    experts: Transitions,
    names: tuple[Sequence[str], Sequence[str]],
    ends_in_success: bool,
) -> Briefing:
    """Summarise the logs for the prompts.

    `names` holds the names of the observation's entries and of the action's. Either may be empty.
    """
    sizes = {"obs": data.observations.shape[1], "action": data.actions.shape[1]}
    places = [(group, index) for group, size in sizes.items() for index in range(size)]
    given = [name for own, size in zip(names, sizes.values(), strict=True) for name in own or [""] * size]
    chosen = identifiers(given, [f"{group}_{index}" for group, index in places])
    columns = [*data.next_observations.T, *data.actions.T]
    typical = np.median(np.hstack([experts.next_observations, experts.actions]), axis=0)
    variables = [
        Variable(name, *place, float(column.min()), float(column.max()), float(median))
        for name, place, column, median in zip(chosen, places, columns, typical, strict=True)
    ]
    labels = [
        name if not own or name == plain else " ".join(own.split())[:MAX_LABEL_CHARACTERS]
        for name, own, plain in zip(chosen, given, distinct_names(given), strict=True)
    ]
    return Briefing(
        description,
        variables,
        labels,
        observation_size=sizes["obs"],
        action_size=sizes["action"],
        discrete=data.action_choices() is not None,
        expert_steps=round(experts.lengths.mean()),
        data_steps=round(data.lengths.mean()),
        terminal_share=float(data.terminals.sum() / data.episode_count),
        ends_in_success=ends_in_success,
    )
