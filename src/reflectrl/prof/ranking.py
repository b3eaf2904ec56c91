"""Scoring reward programs on the data and on noisy copies of the expert, and tuning their constants."""

import ast
import math
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np

from reflectrl.base.errors import RunError
from reflectrl.prof.data.transitions import Transitions
from reflectrl.prof.dominance import Dominance, Returns, dominance, games_ranking
from reflectrl.prof.labels import Scaling, nearness
from reflectrl.prof.programs.functions import Rejection
from reflectrl.prof.programs.subset import SIGNATURE, check_program
from reflectrl.prof.sandbox.client import Sample, Sandbox
from reflectrl.prof.settings import RewardSettings
from reflectrl.programs.constants import Constant, named_numbers, replace_nodes
from reflectrl.runs.run import Run, derive_seed

# Tuning a program's constants against the score, which the paper leaves to the model alone.

MAX_CONSTANTS = 40
MIN_MAGNITUDE = 1e-5  # anything smaller guards a division
PULL = 0.003  # score lost for each squared e-fold that a constant moves: what the model wrote stands until refuted
POPULATION = 10


def tunable_constants(source: str) -> list[ast.Constant]:
    """Numbers written with a decimal point, unless they are exponents, indices or constants marked `# fixed`."""
    tree, named = ast.parse(source), _named(source)
    fixed = set()
    for node in ast.walk(tree):
        match node:
            case ast.BinOp(op=ast.Pow(), right=part) | ast.Subscript(slice=part) | ast.FormattedValue(value=part):
                fixed |= set(ast.walk(part))
            case ast.Call(func=function, args=[_, part]) if ast.unparse(function).endswith(("pow", "power", "norm")):
                fixed |= set(ast.walk(part))
    constants = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and isinstance(node.value, float) and node not in fixed
        if MIN_MAGNITUDE <= node.value < np.inf and named.get(_end(node), True)
    ]
    return sorted(constants, key=lambda node: (node.lineno, node.col_offset))[:MAX_CONSTANTS]


def with_constants(source: str, constants: Sequence[ast.Constant], values: Sequence[float] | np.ndarray) -> str:
    """The same text with other numbers, each within its marked range. Three digits keep it readable."""
    named, texts = _named(source), []
    for node, value in zip(constants, values, strict=True):
        size = float(value if value == node.value else f"{value:.3g}")
        if constant := named.get(_end(node)):
            size = abs(min(max(math.copysign(size, constant.value), constant.low), constant.high))
        texts.append((node, repr(size)))
    return replace_nodes(source, texts)


def _named(source: str) -> dict[tuple[int, int | None], Constant | None]:
    return {_end(node): constant for constant, node in named_numbers(source)}


def _end(node: ast.expr) -> tuple[int, int | None]:
    """Where a number ends, which is the same with or without its sign."""
    return node.lineno, node.end_col_offset


def tune(source: str, objective: Callable[[str], float], evaluations: int, seed: int) -> str:
    """Scale the constants by CMA-ES so as to raise `objective`. No sign changes, so each term keeps its meaning."""
    from cmaes import CMA

    constants = tunable_constants(source)
    if not constants:
        return source
    written = np.array([node.value for node in constants])
    optimiser = CMA(np.zeros(max(2, len(written))), sigma=0.7, seed=seed, population_size=POPULATION)
    best, best_value = source, objective(source)
    for _ in range(evaluations // POPULATION):
        tried = []
        for _ in range(POPULATION):
            point = optimiser.ask()
            logs = point[: len(written)]
            variant = with_constants(source, constants, written * np.exp(logs))
            value = objective(variant) - PULL * float(logs @ logs)
            tried.append((point, -value))
            if value > best_value:
                best, best_value = variant, value
        optimiser.tell(tried)
    return best


# Scoring programs: on most of the data, on what was kept aside, and on a small sample for tuning.

TUNING_TRANSITIONS = 40_000  # of the data, and again of the copies
MIN_TUNING_EPISODES = 30
QUANTILES = np.linspace(0, 1, 41)
KNOWN_GOOD = f"{SIGNATURE}:\n    return obs[0] + action[0]\n"


@dataclass(frozen=True)
class Candidate:
    """A program that ran. One that did not has a reason in the journal, and never a score."""

    number: int
    round: int
    author: str
    parent: int | None
    source: str
    fitted: Dominance
    heldout: Dominance | None
    gaming: bool
    merit: float  # the score, plus the weighted agreement

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "Candidate":
        scores: dict[str, Any] = {name: entry[name] and Dominance(**entry[name]) for name in ("fitted", "heldout")}
        return cls(**{name: entry[name] for name in cls.__dataclass_fields__} | scores)

    @property
    def rank(self) -> tuple[bool, float, int]:
        """Higher is better, and the earlier wins a tie."""
        return not self.gaming, self.merit, -self.number


def split_samples(data: Transitions, experts: Transitions, settings: RewardSettings) -> dict[str, Sample]:
    """The samples `fitted`, `tuning` and, unless the data is too small, `heldout`. Each has its own noise."""
    generator = np.random.default_rng(derive_seed(settings.seed, "split"))
    order, expert_order = generator.permutation(data.episode_count), generator.permutation(experts.episode_count)
    aside = int(settings.holdout * data.episode_count)
    experts_aside = min(int(np.ceil(settings.holdout * len(expert_order))), len(expert_order) - 1) if aside else 0
    kept_experts = experts.select(expert_order[experts_aside:])
    # Noise on a choice would make an action that does not exist.
    action_noise = settings.action_noise if data.action_choices() is None else 0
    scales = settings.observation_noise * experts.observations.std(axis=0), action_noise * experts.actions.std(axis=0)

    def sample(name: str, episodes: np.ndarray, of_experts: Transitions, copies: float) -> tuple[str, Sample]:
        count = int(np.clip(copies, 1, settings.copies))
        return name, Sample(data.select(episodes), of_experts, count, scales, derive_seed(settings.seed, name))

    few, few_copies = (max(MIN_TUNING_EPISODES, int(TUNING_TRANSITIONS / x.lengths.mean())) for x in (data, experts))
    samples = [
        sample("fitted", order[aside:], kept_experts, settings.copies),
        sample("tuning", order[aside:][:few], kept_experts, few_copies),
    ]
    if aside:
        unseen = experts.select(expert_order[:experts_aside]) if experts_aside else experts
        samples.append(sample("heldout", order[:aside], unseen, settings.holdout * settings.copies))
    return dict(samples)


class Ranking:
    """The buffer of scored candidates. Every program, rejected or not, is a `candidate` entry of the journal."""

    def __init__(
        self, data: Transitions, experts: Transitions, success: bool, settings: RewardSettings, run: Run
    ) -> None:
        self._settings, self._run, self._success = settings, run, success
        self._samples = split_samples(data, experts, settings)
        self._sandbox = Sandbox(self._samples, settings.code_seconds)
        self._nearness = {name: nearness(x.data, x.experts, success) for name, x in self._samples.items()}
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
            self._sandbox.returns(KNOWN_GOOD, "tuning")
        except Rejection as rejection:
            raise RunError(f"Even a trivial reward cannot be scored here: {rejection}.") from None

    def add(self, source: str, round: int, author: str, parent: Candidate | None) -> Candidate:
        """Score a program, and then its tuned twin. Raise `Rejection` if it cannot be used."""
        for known in self.candidates:
            if known.source == source:
                return known
        written = self._enter(source, round, author, parent)
        if self._settings.tuning:
            seed = derive_seed(self._settings.seed, "tuning", written.number)
            tuned = partial(tune, source, self._tuning_merit, self._settings.tuning, seed)
            variant = self._run.recall("tuning", source, lambda: {"source": tuned()})["source"]
            if all(known.source != variant for known in self.candidates):
                with suppress(Rejection):
                    self._enter(variant, round, "tuning", written)
        return written

    def close(self) -> None:
        self._sandbox.close()

    def _enter(self, source: str, round: int, author: str, parent: Candidate | None) -> Candidate:
        facts: dict[str, Any] = {
            "number": len(self.candidates) + len(self.rejections) + 1,
            "round": round,
            "author": author,
            "parent": parent and parent.number,
            "source": source,
        }
        entry = self._run.recall("candidate", facts, lambda: facts | self._measure(source))
        if "rejection" in entry:
            self.rejections.append(entry["rejection"])
            raise Rejection(entry["rejection"])
        self.candidates.append(Candidate.from_entry(entry))
        return self.candidates[-1]

    def _measure(self, source: str) -> dict[str, Any]:
        try:
            check_program(source)
            names = [name for name in ("fitted", "heldout") if name in self._samples]
            paid = self._returns(source, names, verify=True)
            scores = {name: dominance(paid[name], self._settings.delta, self._nearness[name]) for name in names}
        except Rejection as rejection:
            return {"rejection": str(rejection)}
        returns, fitted, heldout, gaming = paid["fitted"], scores["fitted"], scores.get("heldout"), False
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
        """Without delta, whose margin a large offset would widen until the expert beats every episode."""
        try:
            return self._merit(dominance(self._returns(source, ["tuning"])["tuning"], 0, self._nearness["tuning"]))
        except Rejection:
            return -1 - self._settings.agreement  # below any that runs

    def _returns(self, source: str, names: Sequence[str], verify: bool = False) -> dict[str, Returns]:
        """What the program pays in each sample, once it is rescaled over all of them as the labels will be."""
        unscaled = {name: self._sandbox.returns(source, name, verify and name == names[0]) for name in names}
        scaling = Scaling.fit(np.array([each.extremes for each in unscaled.values()]), self._success)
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
    """A program's reward for every transition of `data`."""
    no_noise = np.zeros(data.observations.shape[1]), np.zeros(data.actions.shape[1])
    with closing(Sandbox({"all": Sample(data, data.select(np.array([0])), 1, no_noise, 0)}, seconds)) as sandbox:
        try:
            return sandbox.rewards(source, "all")
        except Rejection as rejection:
            raise RunError(f"The best program could not label the data: {rejection}.") from None
