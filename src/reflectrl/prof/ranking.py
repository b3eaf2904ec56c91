"""Ranks reward programs by their dominance score, which measures how clearly a reward prefers the expert.

Each is scored on the logs and on noisy copies of the expert. The paper's equations were not available, so the formulas
are our reconstruction.
"""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from reflectrl.base.errors import RunError
from reflectrl.prof.data.dataset import Transitions
from reflectrl.prof.labels import Scaling, nearness
from reflectrl.prof.reward_code import SIGNATURE, Rejection, check_program, tune
from reflectrl.prof.sandbox import Returns, Sample, Sandbox
from reflectrl.prof.settings import RewardSettings
from reflectrl.runs.run import Run, derive_seed

GAMING_GAP = 0.1
GAMING_STANDARD_ERRORS = 3
_ROUNDING = 1e-9  # equal returns that were summed in another order must still tie


@dataclass(frozen=True)
class Dominance:
    """The two halves of the score, from the data and from noisy copies, and the agreement with nearness."""

    data: float
    noise: float
    agreement: float

    @property
    def score(self) -> float:
        return (self.data + self.noise) / 2


def data_dominance(experts: np.ndarray, data: np.ndarray, delta: float, offset: float = 0.0) -> float:
    """Return the share of episodes with G <= G_e + delta |G_e - offset|, where G_e is the lowest expert return.

    The margin leaves out the offset. Otherwise one rare penalty would widen it until the expert beat every episode.
    """
    level = experts.min()
    return float(np.mean(data <= level + delta * abs(level - offset) + _ROUNDING * abs(level)))


def noise_dominance(originals: np.ndarray, copies: np.ndarray) -> float:
    """Return the share of copies that earn strictly less than their original. A constant reward gets 0."""
    return float(np.mean(copies < originals - _ROUNDING * np.abs(originals)))


def spearman(first: np.ndarray, second: np.ndarray) -> float | None:
    """Return the rank correlation, or None if either side is all ties."""
    from scipy.stats import rankdata

    return float(np.corrcoef(rankdata(first), rankdata(second))[0, 1]) if np.ptp(first) and np.ptp(second) else None


def dominance(returns: Returns, delta: float, nearness: np.ndarray) -> Dominance:
    """Return both halves of the score, and the rank correlation of the returns with `nearness` to the expert.

    That correlation, the agreement, is our addition. The score only asks that the expert comes first, so many rewards
    tie on it however they order the other episodes.
    """
    return Dominance(
        data_dominance(returns.experts, returns.data, delta, returns.offset),
        noise_dominance(returns.originals, returns.copies),
        spearman(returns.data, nearness) or 0.0,
    )


def games_ranking(fitted: Dominance, heldout: Dominance, episodes: int, copies: int) -> bool:
    """Return whether either half of the score falls on the held-out sample by more than chance explains.

    `episodes` and `copies` are the sizes of that sample.
    """
    for seen, unseen, count in ((fitted.data, heldout.data, episodes), (fitted.noise, heldout.noise, copies)):
        share = (seen + unseen) / 2
        if seen - unseen > GAMING_GAP + GAMING_STANDARD_ERRORS * np.sqrt(share * (1 - share) / count):
            return True
    return False


TUNING_TRANSITIONS = 40_000  # the transitions of the data, and again of the noisy copies, that tuning uses
MIN_TUNING_EPISODES = 30
QUANTILES = np.linspace(0, 1, 41)
TRIVIAL_REWARD = f"{SIGNATURE}:\n    return obs[0] + action[0]\n"


@dataclass(frozen=True)
class Candidate:
    """A reward program that ran, with its scores. A rejected program has only a reason in the journal."""

    number: int
    round: int
    author: str
    parent: int | None
    source: str
    fitted: Dominance
    heldout: Dominance | None
    gaming: bool  # whether it scores much worse on the held-out sample, which suggests that it games the ranking
    merit: float  # the dominance score, plus a bonus for ordering the logged episodes by nearness to the expert

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "Candidate":
        """Build a candidate from its journal entry."""
        scores: dict[str, Any] = {name: entry[name] and Dominance(**entry[name]) for name in ("fitted", "heldout")}
        return cls(**{name: entry[name] for name in cls.__dataclass_fields__} | scores)

    @property
    def rank(self) -> tuple[bool, float, int]:
        """The key by which candidates are ordered. Higher is better, and the earlier one wins a tie."""
        return not self.gaming, self.merit, -self.number


def split_samples(data: Transitions, experts: Transitions, settings: RewardSettings) -> dict[str, Sample]:
    """Return the samples on which programs are scored, each with its own noise.

    `fitted` is most of the data and decides the ranking. `tuning` is a small part of it. `heldout` is the rest, which
    shows overfitting, and is absent if the data is too small.
    """
    generator = np.random.default_rng(derive_seed(settings.seed, "split"))
    order, expert_order = generator.permutation(data.episode_count), generator.permutation(experts.episode_count)
    aside = int(settings.holdout * data.episode_count)
    experts_aside = min(int(np.ceil(settings.holdout * len(expert_order))), len(expert_order) - 1) if aside else 0
    kept_experts = experts.select(expert_order[experts_aside:])
    fitted, is_shift = data.select(order[aside:]), settings.noise == "shift"
    observation_noise, action_noise = settings.noise_sizes
    if data.action_choices() is not None:  # noise on a choice would make an action that does not exist
        action_noise = 0
    measured = fitted if is_shift else experts
    scales = observation_noise * measured.observations.std(axis=0), action_noise * measured.actions.std(axis=0)
    logs = _mean_and_range(fitted, experts) if is_shift else None

    def sample(name: str, episodes: Transitions, of_experts: Transitions, copies: float) -> tuple[str, Sample]:
        count = int(np.clip(copies, 1, settings.copies))
        return name, Sample(episodes, of_experts, count, scales, derive_seed(settings.seed, name), logs)

    few, few_copies = (max(MIN_TUNING_EPISODES, int(TUNING_TRANSITIONS / x.lengths.mean())) for x in (data, experts))
    samples = [
        sample("fitted", fitted, kept_experts, settings.copies),
        sample("tuning", data.select(order[aside:][:few]), kept_experts, few_copies),
    ]
    if aside:
        unseen = experts.select(expert_order[:experts_aside]) if experts_aside else experts
        samples.append(sample("heldout", data.select(order[:aside]), unseen, settings.holdout * settings.copies))
    return dict(samples)


def _mean_and_range(data: Transitions, experts: Transitions) -> np.ndarray:
    """Return three rows: each entry's mean in the data, and its lowest and highest value there or in the experts."""
    seen = [data.observations, data.next_observations, experts.observations, experts.next_observations]
    return np.hstack(
        [
            [
                arrays[0].mean(axis=0, dtype=float),
                np.min([each.min(axis=0) for each in arrays], axis=0),
                np.max([each.max(axis=0) for each in arrays], axis=0),
            ]
            for arrays in (seen, [data.actions, experts.actions])
        ]
    )


class Ranking:
    """Scores programs in the sandbox and keeps the results. Each, rejected or not, is journalled as a `candidate`."""

    def __init__(
        self, data: Transitions, experts: Transitions, ends_in_success: bool, settings: RewardSettings, run: Run
    ) -> None:
        self._settings, self._run, self._ends_in_success = settings, run, ends_in_success
        self._samples = split_samples(data, experts, settings)
        self._sandbox = Sandbox(self._samples, settings.code_seconds)
        self._nearness = {name: nearness(x.data, x.experts, ends_in_success) for name, x in self._samples.items()}
        self.candidates: list[Candidate] = []
        self.rejections: list[str] = []

    @property
    def best(self) -> Candidate:
        return max(self.candidates, key=lambda candidate: candidate.rank)

    @property
    def worst(self) -> Candidate:
        return min(self.candidates, key=lambda candidate: candidate.rank)

    def check_sandbox(self) -> None:
        """Try a harmless program, so that a broken evaluator is not blamed on replies that were paid for."""
        try:
            self._sandbox.returns(TRIVIAL_REWARD, "tuning")
        except Rejection as rejection:
            raise RunError(f"Even a trivial reward cannot be scored here: {rejection}.") from None

    def add(self, source: str, round: int, author: str, parent: Candidate | None) -> Candidate:
        """Score a program and, if tuning is on, a copy with tuned constants. Return the program's own candidate.

        Raise `Rejection` if it cannot be used. A program that is already a candidate is not scored again.
        """
        for known in self.candidates:
            if known.source == source:
                return known
        written = self._score_and_keep(source, round, author, parent.number if parent else None)
        if self._settings.tuning:
            seed = derive_seed(self._settings.seed, "tuning", written.number)
            tuned = partial(tune, source, self._tuning_merit, self._settings.tuning, seed)
            variant = self._run.recall("tuning", source, lambda: {"source": tuned()})["source"]
            if all(known.source != variant for known in self.candidates):
                with suppress(Rejection):
                    self._score_and_keep(variant, round, "tuning", written.number)
        return written

    def restore(self, entries: Sequence[dict[str, Any]], rescore: bool) -> None:
        """Take over the `candidate` entries of an earlier stage, with their numbers.

        With `rescore` each is scored again, so that it compares fairly with the candidates that follow.
        """
        for entry in entries:
            with suppress(Rejection):
                if rescore:
                    self._score_and_keep(entry["source"], entry["round"], entry["author"], entry["parent"])
                else:
                    self._keep(entry)

    def close(self) -> None:
        self._sandbox.close()

    def _score_and_keep(self, source: str, round: int, author: str, parent: int | None) -> Candidate:
        facts: dict[str, Any] = {
            "number": len(self.candidates) + len(self.rejections) + 1,
            "round": round,
            "author": author,
            "parent": parent,
            "source": source,
        }
        return self._keep(self._run.recall("candidate", facts, lambda: facts | self._measure(source)))

    def _keep(self, entry: dict[str, Any]) -> Candidate:
        if "rejection" in entry:
            self.rejections.append(entry["rejection"])
            raise Rejection(entry["rejection"])
        self.candidates.append(Candidate.from_entry(entry))
        return self.candidates[-1]

    def _measure(self, source: str) -> dict[str, Any]:
        """Return a program's scores, or the reason for rejecting it, as the journal stores them."""
        try:
            check_program(source)
            names = [name for name in ("fitted", "heldout") if name in self._samples]
            by_sample = self._returns(source, names, verify=True)
            scores = {name: dominance(by_sample[name], self._settings.delta, self._nearness[name]) for name in names}
        except Rejection as rejection:
            return {"rejection": str(rejection)}
        returns, fitted, heldout, gaming = by_sample["fitted"], scores["fitted"], scores.get("heldout"), False
        if heldout:
            aside = self._samples["heldout"]
            gaming = games_ranking(fitted, heldout, aside.data.episode_count, aside.copies)
        return {
            "fitted": asdict(fitted),
            "heldout": heldout and asdict(heldout),
            "gaming": gaming,
            "merit": self._merit(fitted),
            "expert_return": float(returns.experts.min()),
            "data_quantiles": np.quantile(returns.data, QUANTILES).tolist(),
            "noise_quantiles": np.quantile(returns.copies - returns.originals, QUANTILES).tolist(),
        }

    def _tuning_merit(self, source: str) -> float:
        """Return the merit that tuning maximises.

        It uses a `delta` of 0. That tolerance is relative to the expert's return, so tuning could otherwise widen it by
        adding a constant to the reward, until the expert counted as beating every episode.
        """
        try:
            return self._merit(dominance(self._returns(source, ["tuning"])["tuning"], 0, self._nearness["tuning"]))
        except Rejection:
            return -1 - self._settings.agreement  # lower than the merit of any program that runs

    def _returns(self, source: str, names: Sequence[str], verify: bool = False) -> dict[str, Returns]:
        """Return the program's returns in each named sample, rescaled over all of them as the labels will be."""
        unscaled = {name: self._sandbox.returns(source, name, verify and name == names[0]) for name in names}
        scaling = Scaling.fit(np.array([each.extremes for each in unscaled.values()]), self._ends_in_success)
        return {name: _rescaled(returns, scaling, self._samples[name]) for name, returns in unscaled.items()}

    def _merit(self, scores: Dominance) -> float:
        return scores.score + self._settings.agreement * scores.agreement


def _rescaled(returns: Returns, scaling: Scaling, sample: Sample) -> Returns:
    experts = scaling.apply(returns.experts, sample.experts.lengths)
    # A copy is only ever compared with its original, which is as long, so neither needs the offset.
    return Returns(
        experts,
        scaling.apply(returns.data, sample.data.lengths),
        scaling.scale * returns.copies,
        scaling.scale * returns.originals,
        offset=scaling.offset * sample.experts.lengths[experts.argmin()],
    )


def program_rewards(source: str, data: Transitions, seconds: float) -> np.ndarray:
    """Return a program's reward for every transition of `data`, computed in the sandbox."""
    no_noise = np.zeros(data.observations.shape[1]), np.zeros(data.actions.shape[1])
    with closing(Sandbox({"all": Sample(data, data.select(np.array([0])), 1, no_noise, 0)}, seconds)) as sandbox:
        try:
            return sandbox.rewards(source, "all")
        except Rejection as rejection:
            raise RunError(f"The best program could not label the data: {rejection}.") from None
