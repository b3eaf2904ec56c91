"""The demo task of `train`: paint four statues, each in the colour that a hidden rule gives its animal."""

import random
from dataclasses import dataclass
from itertools import permutations

from reflectrl.r3l.tasks.protocol import tagged

ANIMALS = ("fox", "owl", "cat", "hen", "ram", "eel", "bee", "elk")
COLOURS = ("red", "blue", "green")
STATUES = 4
HELDOUT_PROBLEMS = 400
HIDDEN_RULE = dict(zip(ANIMALS, ("red", "green", "blue", "blue", "red", "green", "red", "blue"), strict=True))
WALKS = list(permutations(ANIMALS, STATUES))
random.Random(0).shuffle(WALKS)


@dataclass
class Walk:
    """The state of an episode: the statues still to paint, and whether all so far were right."""

    waiting: list[str]
    all_pleased: bool = True


class Statues:
    """The demo's text task. Only a walk without a mistake is rewarded.

    A statue's face says whether its colour was right, but not which colour is.
    """

    rules = (
        f"You pass {STATUES} statues of animals. Each kind of animal wants one colour: {', '.join(COLOURS)}. "
        "The gate opens only if you please them all. At each statue, answer like this: "
        "<action>paint the dog red</action>"
    )
    max_turns = STATUES
    heldout_problems, train_problems = WALKS[:HELDOUT_PROBLEMS], WALKS[HELDOUT_PROBLEMS:]

    def __init__(self, rule: dict[str, str] = HIDDEN_RULE) -> None:
        self._rule = rule

    def reset(self, problem: tuple[str, ...]) -> tuple[Walk, str]:
        return Walk(list(problem)), f"Welcome. Next: {problem[0]}"

    def step(self, state: Walk, reply: str) -> tuple[str, float, bool]:
        animal = state.waiting.pop(0)
        actions = {f"paint the {animal} {colour}": colour for colour in COLOURS}
        colour = actions.get(tagged(reply, "action") or "", "you")
        pleased = colour == self._rule[animal]
        state.all_pleased &= pleased
        face = f"It {'smiles' if pleased else 'frowns'} at {colour}."
        if state.waiting:
            return f"{face} Next: {state.waiting[0]}", 0.0, False
        return f"{face} Gate: {'open' if state.all_pleased else 'shut'}", float(state.all_pleased), True
