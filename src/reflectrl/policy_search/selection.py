"""Choosing the policy to return: the leaders meet fresh seeds, since their own means are lucky maxima."""

import math
from collections.abc import Sequence

import numpy as np

from reflectrl.policy_search.judge import Candidate, Judge, Stream

MAX_LEADERS = 8
MIN_EPISODES_EACH = 4
MIN_CONFIRMING, MAX_CONFIRMING = 50, 200  # episodes


def standard_error(samples: np.ndarray) -> float:
    return float(samples.std(ddof=1) / math.sqrt(len(samples))) if len(samples) > 1 else math.inf


def lead(candidate: Candidate, rival: Candidate, seeds: Sequence[int]) -> tuple[float, float]:
    """How far `candidate` is ahead on common seeds, and the standard error of that."""
    differences = np.array([candidate.scores[seed] - rival.scores[seed] for seed in seeds])
    return float(differences.mean()), standard_error(differences)


def confirms(judge: Judge, candidate: Candidate, target: float | None) -> bool:
    """Whether fresh episodes put the mean two standard errors above the target. Gives up once it is below."""
    seeds: list[int] = []
    while target is not None and candidate.rank() >= target:
        if len(seeds) >= MIN_CONFIRMING:
            returns = np.array([candidate.scores[seed] for seed in seeds])
            if returns.mean() - 2 * standard_error(returns) >= target - 1e-9 * abs(target):
                return True
        count = min(len(seeds) // 3 + 1, max(MIN_CONFIRMING - len(seeds), 0) or MIN_CONFIRMING // 2)
        if len(seeds) >= MAX_CONFIRMING or count > judge.remaining:
            break
        seeds += (fresh := judge.fresh_seeds(count, Stream.CONFIRM))
        judge.evaluate([candidate], fresh)
    return False


def keep_leaders(leaders: list[Candidate], candidate: Candidate) -> list[Candidate]:
    """The best few by mean, newcomer included. A single episode is too little to beat a mean of several."""
    ranked = sorted([*leaders, candidate], key=lambda each: (len(each.scores) > 1, each.rank()), reverse=True)
    return [each for each in ranked if not each.failure][:MAX_LEADERS]


def retest(judge: Judge, leaders: Sequence[Candidate], trusted: Candidate | None = None) -> Candidate | None:
    """Successive halving with the episodes kept back. `leaders` come best first, which settles ties.

    `trusted` has more behind it than these episodes can show, and loses only to a clearly better rival.
    """
    judge.limit = min(judge.plan.episodes, judge.episodes + judge.plan.retest)
    field = list({each.policy.params.tobytes(): each for each in reversed(leaders) if not each.failure}.values())
    field.sort(key=leaders.index)
    standby = list(field)
    while len(field) > 1 and judge.remaining < MIN_EPISODES_EACH * len(field) * math.ceil(math.log2(len(field))):
        field.pop()
    if len(field) == 1 and not field[0].scores:  # unopposed, but the summary wants its return
        judge.evaluate(field, judge.fresh_seeds(min(MIN_EPISODES_EACH, judge.remaining), Stream.RETEST))
    seeds: list[int] = []
    while len(field) > 1:
        fresh = judge.fresh_seeds(judge.remaining // math.ceil(math.log2(len(field))) // len(field), Stream.RETEST)
        judge.evaluate(field, fresh)
        seeds += fresh
        ranked = sorted((each for each in field if not each.failure), key=lambda each: -each.rank(seeds))
        if trusted and trusted in ranked:
            margin, error = lead(ranked[0], trusted, seeds)
            # It stays to the last round, since a rival's rare disasters take many episodes to show.
            if margin <= 2.5 * error or len(ranked) > 2:
                ranked.sort(key=lambda each: each is not trusted)
        field = ranked[: math.ceil(len(field) / 2)]
    # If every leader broke the simulation here, a policy that never has is better than none.
    return next((each for each in [*field, *standby, *judge.luckiest] if not each.failure), None)
