"""Simon Says from TextWorldExpress (Jansen and Côté, arXiv 2208.01174), as a task of `reflectrl train`."""

from dataclasses import dataclass
from functools import cache

Game = tuple[str, int]  # one of the simulator's folds, and a seed in it


@dataclass
class Played:
    game: Game
    actions: tuple[str, ...] = ()


class SimonSays:
    """Simon lists the actions at the start, and the agent takes one in each turn. A wrong one ends the game."""

    rules = "Your task is to do exactly what Simon says."  # the game's own words

    def __init__(self, length: int, fold: str = "test", partial_credit: bool = False) -> None:
        """Only a win is rewarded, as in R3L's ALFWorld runs. With `partial_credit`, the reward is the game's score."""
        from textworld_express import TextWorldExpressEnv

        self.max_turns, self._partial_credit = length, partial_credit
        self._simulator = TextWorldExpressEnv()
        self._simulator.load("simonsays", f"gameLength={length},memorization=1")
        self.train_problems = [("train", seed) for seed in self._simulator.getValidSeedsTrain()]
        seeds = {"dev": self._simulator.getValidSeedsDev, "test": self._simulator.getValidSeedsTest}
        self.heldout_problems = [(fold, seed) for seed in seeds[fold]()]
        self._play = cache(self._play_from_start)

    def reset(self, problem: Game) -> tuple[Played, str]:
        return Played(problem), self._play(problem, ())[0]

    def step(self, state: Played, reply: str) -> tuple[str, float, bool]:
        state.actions += (reply.strip(),)
        observation, gain, done = self._play(state.game, state.actions)
        if gain <= 0:
            return observation, 0.0, True
        return observation, gain if self._partial_credit else float(done), done

    def close(self) -> None:
        del self._simulator  # which closes it; a second close can raise

    def _play_from_start(self, game: Game, actions: tuple[str, ...]) -> tuple[str, float, bool]:
        """The simulator holds one game, and many are under way at once."""
        observation, _ = self._simulator.reset(gameFold=game[0], seed=game[1])
        reward, done = 0.0, False
        for action in actions:
            observation, reward, done, _ = self._simulator.step(action)
        return observation, reward, done
