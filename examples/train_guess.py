"""A text task of your own: guess a number, told only whether it is higher or lower.

reflectrl train examples/train_guess.py:Guess --lora-rank 8 --reply-tokens 16
"""

import re


class Guess:
    rules = "Guess my number. Reply with one whole number."
    max_turns = 5

    def __init__(self, largest=30):  # set by --task-kwargs '{"largest": 100}'
        self.largest = largest
        numbers = range(1, largest + 1)
        self.train_problems = [number for number in numbers if number % 4]
        self.heldout_problems = [number for number in numbers if not number % 4]

    def reset(self, problem):
        """Return the episode's state, which can be any object, and its first observation."""
        return {"secret": problem}, f"It is between 1 and {self.largest}."

    def step(self, state, reply):
        """Return the observation, the reward and whether the episode is over. A total reward of 1 is a success."""
        numbers = re.findall(r"\d{1,9}", reply)
        if not numbers:
            return "That is no number.", 0.0, False
        guess = int(numbers[-1])
        if guess == state["secret"]:
            return "Right.", 1.0, True
        return ("Higher." if guess < state["secret"] else "Lower."), 0.0, False
