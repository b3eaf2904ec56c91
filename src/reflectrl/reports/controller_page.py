"""The pages whose episodes are played for them: that of a controller file, and that of two policies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflectrl.evaluation import wording
from reflectrl.evaluation.bench import IDLE, RESULT
from reflectrl.evaluation.commands import SIDES, play_pair
from reflectrl.evaluation.entrants import load_entrants, seed_range
from reflectrl.evaluation.heldout import summarise
from reflectrl.policies.kinds import idle_policy
from reflectrl.reports.policy_page import at_work, details, film, headline, policy_text, sensitivity, spread
from reflectrl.runs.blocks import Alert, Block, Columns, Figures, Paragraph, Section, Stack, Table, show


def controller_sections(path: Path, episodes: int = 100, **plant: Any) -> list[Section]:
    seeds, entrants = seed_range(0, episodes), load_entrants([path], **plant)
    bench, [policy] = entrants.bench, entrants.policies
    idle = idle_policy(bench.task.observation, bench.task.action)
    cards = bench.score({RESULT: policy, IDLE: idle}, seeds, traces=True)
    cards[RESULT].require_score(path)
    summary, shown = summarise(cards, bench.settings.robust or "mean"), {path.name: cards[RESULT]}
    account = Paragraph(f"On {bench.task.name}, from the seeds 0 to {episodes - 1}.")
    replays = [film(bench.first_task, policy, 0), *sensitivity(bench, policy, seeds)]
    return [
        Section("Result", [*map(Alert, entrants.warnings), *headline(summary, "Mean return"), account]),
        Section("The controller at work", at_work(shown)),
        Section("Episodes", details(summary, shown)),
        Section("Policy", [policy_text(policy), *replays]),
    ]


def pair_sections(paths: Sequence[Path], episodes: int = 100, **plant: Any) -> list[Section]:
    seeds, entrants = seed_range(0, episodes), load_entrants(paths, **plant)
    comparison, cards = play_pair(entrants, seeds, traces=True)
    scores = {side.upper(): comparison[side] for side in SIDES}
    figures = {"A less B": show(comparison["difference"]), "95% interval": wording.ends(comparison["ci"])}
    figures |= {f"{side}: {score['name']}": show(score["return"]) for side, score in scores.items()}
    caption = f"{episodes:,} common seeds on {comparison['task']}. A win is an episode in which A earned more."
    verdict: list[Block] = [*map(Alert, comparison["warnings"]), Figures(figures), Paragraph(comparison["verdict"])]
    verdict.append(Table(*wording.comparison_table(comparison), caption))
    for side, score in scores.items():
        if score["violations"]:
            verdict.append(Paragraph(f"{side} broke a limit in {wording.violations(score['violations'])}."))
        if score["failures"]:
            verdict.append(Paragraph(f"Under {side} the simulator failed in {wording.failures(score['failures'])}."))
    shown = dict(zip(scores, cards, strict=True))
    texts = [Stack(side, [policy_text(policy)]) for side, policy in zip(scores, entrants.policies, strict=True)]
    return [
        Section("Verdict", verdict),
        Section("The controllers at work", [Paragraph("A's episodes, with B's on the same seeds."), *at_work(shown)]),
        Section("Episodes", spread(shown)),
        Section("Policies", [Columns(texts)]),
    ]
