"""Finds what a search begins from: the user's start, and what the run's earlier stages found and spent.

Within a stage, a run resumes exactly, by replaying its journal. A new stage begins when the run gets more budget, or
when its method's revision or its simulator has changed. It starts from the best candidates of the stages before it.
"""

import shutil
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from logging import getLogger
from pathlib import Path
from statistics import fmean
from typing import Any

from reflectrl.base.errors import InputError
from reflectrl.base.statistics import standard_error
from reflectrl.compiler.clocks import Clocks
from reflectrl.compiler.lowering.program import AlwaysFails, lower
from reflectrl.models.adviser import Budget
from reflectrl.policies.fail_safe import FailSafe
from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policies.storage import POLICY, load_controller, load_policy, policy_from_json, save_policy
from reflectrl.policy_search.candidate import START, Candidate
from reflectrl.policy_search.evaluator import BudgetSpent, Evaluator, steps_of
from reflectrl.policy_search.proposer import Batch, Context, Proposer
from reflectrl.policy_search.protections import Protections
from reflectrl.policy_search.state import SearchState
from reflectrl.programs.subset import OutsideSubset, check
from reflectrl.runs.inputs import Inputs
from reflectrl.runs.run import Run
from reflectrl.runs.stored import SUMMARY, Entry, StoredRun, update_record
from reflectrl.tasks.spaces import Layout
from reflectrl.tasks.task import Task

EARLIER = "earlier"  # the folder that keeps each finished stage's result


def open_stage(run: Run, revision: int) -> tuple[int, Iterator[Entry]]:
    """Return the number of the current stage, from 0, and the journal's entries before it.

    A new stage is begun if need be. The caller must read all the entries before the run continues.
    """
    stored, log = StoredRun(run.folder), getLogger(__name__)
    record, stages = stored.record, stored.record.get("stages", [])
    if not run.replaying:
        update_record(run.folder, revision=revision)
    elif (recorded := record.get("revision", 1)) != revision:
        log.warning(
            f"This run began under revision {recorded} of its method, and this is revision {revision}. It goes on "
            "from the policies and replies in its journal, and what it has spent still counts."
        )
        stages = [*stages, sum(1 for _ in stored.entries())]
        update_record(run.folder, revision=revision, stages=stages)
    inputs = Inputs(**record.get("inputs", {}))
    if run.replaying and (now := inputs.reread()) != inputs:
        # The simulator has changed, so begin a new stage: older measurements must not choose the result.
        length = sum(1 for _ in stored.entries())
        stages = stages if length in stages else [*stages, length]
        update_record(run.folder, inputs=asdict(now), stages=stages)
    return len(stages), run.pass_over(stages[-1] if stages else 0)


def raise_budget(stored: StoredRun, episodes: int) -> None:
    """Begin a new stage with this total of episodes. The result so far, if there is one, moves to `earlier/N`."""
    stages, summary = stored.record.get("stages", []), stored.summary
    spent = max((each["data"]["episodes"] for each in stored.entries("iteration")), default=0)
    if episodes <= (spent := summary["episodes"] if summary else spent):
        raise InputError(f"--episodes is the run's total, and it has spent {spent:,} already. Give a larger number.")
    if summary:
        restore(stored)
        kept = stored.folder / EARLIER / str(len(stages) + 1)
        kept.mkdir(parents=True, exist_ok=True)
        shutil.copy(stored.folder / POLICY, kept)
        (stored.folder / SUMMARY).replace(kept / SUMMARY)
    settings = stored.settings | {"episodes": episodes, "iterations": None}
    update_record(stored.folder, settings=settings, stages=[*stages, sum(1 for _ in stored.entries())])


def restore(stored: StoredRun) -> None:
    """Write a finished run's policy.json again from its journal, if the file is gone."""
    summary = stored.summary
    if summary is None or (stored.folder / POLICY).exists():
        return
    found = [each["data"] for each in stored.entries("task", "candidate")]
    matches = [each["policy"] for each in found if "policy" in each and each["policy"]["params"] == summary["params"]]
    if not matches:
        raise InputError(f"{stored.folder} has lost {POLICY}, and its journal does not hold it. Restore a backup.")
    layouts = [Layout.from_json(found[0][role]) for role in ("observation", "action")]
    policy = policy_from_json(matches[-1], *layouts)
    if chosen := summary.get("fail_safe"):
        policy = policy.with_fail_safe(FailSafe.from_json(chosen, *layouts))
    save_policy(policy, stored.folder)
    getLogger(__name__).warning(f"{POLICY} was missing, and has been written again from the journal.")


LEADERS_KEPT = 4
OPENING_SEEDS = 4
RULE_SEEDS = (4, 12, 32)  # a comparison with the start goes on to the next number of seeds unless it is clear
CLEAR = 4.0  # the lead, in standard errors, that is clear


class StartProposer(Proposer):
    """Takes the first turn of a search to score `context.starts`, on seeds that the races will use again."""

    def __init__(self, context: Context) -> None:
        self._context = context

    def ask(self) -> Batch | None:
        context = self._context
        if not context.starts:
            return None
        count = min(OPENING_SEEDS, max(1, context.state.remaining // (8 * len(context.starts))))
        starts = context.starts[: context.state.remaining]
        return Batch(starts, context.seeds.common[:count], listed=True, decisive=True)

    def recommend(self) -> list[Candidate]:
        return [each for each in self._context.starts if each.has_score]


class StartRule:
    """Keeps margins from being bought with a lower return than the user's start has on the undisturbed plant.

    It allows everything without margins, and if the start fails or breaks a limit there, since those come first.
    """

    def __init__(self, context: Context, evaluator: Evaluator) -> None:
        self._objective, self._evaluator = context.objective, evaluator
        self.start = next((each for each in context.starts if each.proposer == START and context.margins), None)
        self._plain = self.start and Candidate(self.start.policy, START)  # plays only undisturbed, which costs less
        self.refused: list[Candidate] = []

    def allows(self, candidate: Candidate) -> bool:
        """Return whether the candidate is ahead of the start by a standard error, on seeds that it has played.

        A lead that is merely not negative would show as a loss in many held-out scores.
        """
        start, plain, objective = self.start, self._plain, self._objective
        if not (start and plain and candidate.has_score) or candidate.proposer == START:
            return True
        plain.outcomes |= start.outcomes
        played, lead, error = sorted(candidate.outcomes, key=lambda seed: seed not in plain.outcomes), -1.0, 0.0
        for count in RULE_SEEDS:
            with suppress(BudgetSpent):
                due = [seed for seed in played[:count] if seed not in plain.outcomes]
                self._evaluator.play(Batch([plain], due, disturbed=False))
            if (
                start.failure
                or objective.failures(plain)
                or any(each.undisturbed_violation for each in plain.outcomes.values())
            ):
                return True
            if seeds := [seed for seed in played if seed in plain.outcomes]:
                gains = objective.undisturbed(candidate, seeds) - objective.undisturbed(plain, seeds)
                lead, error = float(gains.mean()), standard_error(gains) if len(seeds) > 1 else 0.0
                if abs(lead) >= CLEAR * error:
                    break
        self.refused += [candidate] * (lead < error)
        return lead >= error


def load_start(reference: str, task: Task, run: Run) -> Policy:
    """Return the policy of --start, from a controller file or a run folder.

    A resumed run reads the copy in its journal, since the original may have changed.
    """
    if stored := next(StoredRun(run.folder).entries(START), None):
        return policy_from_json(stored["data"]["policy"], task.observation, task.action)
    path = Path(reference)
    if path.suffix.lower() == ".py":
        return _warned_unless_it_exports(load_controller(path, task.observation, task.action), path)
    if not path.exists():
        raise InputError(f"There is no {path}. Give --start a controller's .py file or the folder of a search.")
    policy = load_policy(path)
    form = policy.form
    if (task.observation.counts, task.action.parts) != (form.observation.counts, form.action.parts):
        raise InputError(f"The policy in {path} has other spaces than {task.name}. Start from a run on this plant.")
    start = policy_from_json(form.to_json() | {"params": policy.params}, task.observation, task.action)
    return _warned_unless_it_exports(start, path)


def _warned_unless_it_exports(start: Policy, path: Path) -> Policy:
    """Return the start. Say now, and not after the search, if a result that is tuned from it could not become C."""
    if isinstance(form := start.form, ProgramForm):
        try:
            check(form.source)
            program = lower(form.template, form.observation.size, form.action.size, form.values(start.params))
            Clocks(program).require_lasting()
        except AlwaysFails:  # its first episode says why
            pass
        except OutsideSubset as fault:
            getLogger(__name__).warning(
                f"A result that builds on {path.name} will not export to C: {fault}. If you need C, stop and change "
                "that. It can still be exported as Python."
            )
    return start


@dataclass
class EarlierStages:
    """The candidates and the unused model reply that a run's earlier stages left in its journal."""

    # Each candidate, with its mean return and its number of seeds.
    found: list[tuple[Candidate, float | None, int]] = field(default_factory=list)
    new_bests: list[str] = field(default_factory=list)  # the proposer of each new incumbent
    unused_calls: list[dict[str, Any]] = field(default_factory=list)  # calls whose reply never became a candidate
    last_best: Candidate | None = None
    violations: dict[Candidate, float] = field(default_factory=dict)

    @classmethod
    def read(cls, entries: Iterable[Entry], task: Task, state: SearchState, budget: Budget) -> "EarlierStages":
        """Read the journal's entries, and charge their episodes and model calls to the search's budgets."""
        self, by_id, best = cls(), dict[int, Candidate](), None
        for entry in entries:
            data = entry["data"]
            if entry["kind"] == "call":
                budget.charge(data)
                self.unused_calls = [data]
            elif entry["kind"] == "evaluation":
                self._read_evaluation(data, task, state)
            elif entry["kind"] == "candidate":
                policy = policy_from_json(data["policy"], task.observation, task.action)
                parent = by_id.get(data.get("parent"))
                by_id[data["id"]] = latest = Candidate(policy, data["proposer"], data["reason"], parent, id=data["id"])
                self.found.append((latest, data["mean"], data["count"]))
                self.violations[latest] = data.get("violation", 0.0)
                self.unused_calls = [] if latest.is_from_model else self.unused_calls
                state.proposals[latest.proposer] += 1
            elif entry["kind"] == "iteration":
                # Journals of format 1 count a failed policy's episodes only here, and not in its evaluation.
                state.iteration, state.episodes = data["iteration"], data["episodes"]
                if data["verdict"] == "new best":
                    self.last_best = latest
                if data["verdict"] != "no gain" and best not in (None, data["best"]):
                    self.new_bests.append(data["proposer"])
                best = data["best"]
            elif entry["kind"] == "result":
                self.last_best = by_id[data["id"]]
        return self

    def starts(self, protections: Protections) -> list[Candidate]:
        """Return the candidates that the stage begins with: the last incumbent, the next best, and the user's start."""
        scored = [(count > 1, -self.violations.get(each, 0), mean, each) for each, mean, count in self.found if count]
        ranked = sorted((row for row in scored if row[2] is not None), key=lambda row: row[:3], reverse=True)
        # Keep a model's last proposal even if it was never played, since it was paid for.
        untried = [each for each, _, count in self.found[-1:] if not count and each.is_from_model]
        best: dict[Hashable, Candidate] = {}
        for each in filter(None, [self.last_best, *(row[3] for row in ranked)]):
            best.setdefault(each.policy.identity, each)
        kept = [each for each in [*list(best.values())[:LEADERS_KEPT], *untried] if protections.playable(each.policy)]
        if (start := protections.start) is None:
            return list(dict.fromkeys(kept))
        known = [each for each, _, _ in self.found if each.proposer == START and each.policy.identity == start.identity]
        return list(dict.fromkeys([*kept, *(known[:1] or [Candidate(start, START)])]))

    def _read_evaluation(self, data: dict[str, Any], task: Task, state: SearchState) -> None:
        """Charge an entry's episodes, and keep its policies as candidates if it stores them."""
        for place, (proposer, result) in enumerate(zip(data["proposers"], data["results"], strict=True)):
            count = data.get("episodes", 0) // len(data["results"]) or len(result["returns"]) or 1
            state.charge(proposer, count, steps_of(result))
            # Only a rig's entries hold policies, and failed ones no returns.
            with suppress(KeyError, TypeError, ValueError):
                policy = policy_from_json(data["policies"][place], task.observation, task.action)
                self.found.append((Candidate(policy, proposer), fmean(result["returns"]), count))
