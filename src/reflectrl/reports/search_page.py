"""The report of a search: the result, its stress test, the controller at work, the policy, and how it was found."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from reflectrl.base.errors import ReflectRLError
from reflectrl.evaluation import stress_wording
from reflectrl.evaluation.heldout import stored_scorecards
from reflectrl.evaluation.loading import load_scorer
from reflectrl.evaluation.problem import changes
from reflectrl.evaluation.robustness import MAX_COST
from reflectrl.evaluation.scorer import RESULT, START
from reflectrl.evaluation.stress import stored_tests
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import load_policy, policy_from_json
from reflectrl.reports.policy_page import (
    LIMIT_COLOUR,
    animated_episode,
    episode_details,
    headline,
    lineage,
    policy_text,
    sensitivity,
    signal_charts,
    trace_charts,
)
from reflectrl.reports.progress import iteration_blocks, learning_curve, proposer_name
from reflectrl.rollouts.scoring import heldout_seeds
from reflectrl.runs.blocks import (
    Alert,
    Block,
    Chart,
    Code,
    Columns,
    Figures,
    Fold,
    Paragraph,
    Picture,
    Section,
    Series,
    Table,
    show,
)
from reflectrl.runs.settings import PYTHON_OBJECT
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.spaces import Layout

PAGE_BYTES = 7_000_000  # the most bytes for the animation and the iterations together
REPLAYED_SEEDS = 20


def sections(run: StoredRun, **plant: Any) -> list[Section]:
    """Return the report's content, for a search that is finished or not.

    `plant` gives the task again for the replays, where the run cannot name it or it has moved.
    """
    entries: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for entry in run.entries("task", "candidate", "iteration"):
        entries[entry["kind"]].append(entry["data"])
    if not entries["task"]:
        return [Section("Result", [Paragraph("No episode has been run yet.")])]
    layouts = [Layout.from_json(entries["task"][0][role]) for role in ("observation", "action")]
    candidates: dict[int, dict[str, Any]] = {
        one["id"]: one | {"policy": policy_from_json(one["policy"], *layouts)} for one in entries["candidate"]
    }
    scored = [one for one in candidates.values() if one["mean"] is not None]
    leader = max(scored, key=lambda one: (one["count"] > 1, one["mean"]), default=None)
    summary = run.summary
    policy = load_policy(run.folder) if summary else leader and leader["policy"]

    found = _heldout_sections(run, summary) if summary else {"Result": _unfinished_result(leader, entries["iteration"])}
    found["Result"][:0] = map(Alert, changes(run))
    room = PAGE_BYTES
    if policy:
        replays = _replays(run, policy, plant)
        shown = [policy_text(policy), *replays]
        if isinstance(picture := replays[0], Picture):
            room -= len(picture.content) * 4 // 3
            shown[:2] = [Columns(shown[:2])]
        found["Policy" if summary else "Best policy so far"] = shown
        if short := (summary or {}).get("program_without_observer"):
            found["The best short program"] = [Code(short, "It has no observer. The result had to cost 5% less.")]
        found["Protections"] = _protections(summary or {})
        found["Lineage"] = lineage(policy, candidates)
    found["Learning curve"] = learning_curve(run)
    found["Iterations"] = iteration_blocks(run, entries["iteration"], candidates, room)
    return [Section(title, blocks) for title, blocks in found.items() if blocks]


def _heldout_sections(run: StoredRun, summary: dict[str, Any]) -> dict[str, list[Block]]:
    """Return the blocks that show a finished search's held-out episodes, by the title of their section."""
    found = {"Result": [*headline(summary, "Held-out return"), Paragraph(_search_summary(summary))]}
    if summary["heldout_return"] is None:
        return found
    stored = stored_scorecards(run)
    cards = {role: stored[role] for role in (RESULT, START) if role in stored and not stored[role].failure}
    if not cards:  # the journal was not kept
        return found
    return found | {
        "The controller at work": signal_charts(cards),
        "Stress test": stress_blocks(summary["stress"], stored_tests(run)) if summary.get("stress") else [],
        "Held-out episodes": episode_details(summary, cards),
    }


def _search_summary(summary: dict[str, Any]) -> str:
    """Return a paragraph on how the result was scored, what the search spent, and who proposed the result."""
    if summary["heldout_return"] is None:
        words = f"There is no held-out score: {summary.get('heldout_failure', 'no held-out episodes were asked for')}."
    else:
        each = " in each scenario" if summary.get("heldout_by_scenario") else ""
        words = f"Held out: the mean of {summary['heldout_episodes']:,} episodes{each}, on seeds the search never saw."
    words += (
        f" The search took {summary['episodes']:,} episodes and {summary['model_calls']:,} model calls (stop reason: "
        f"{summary['stop_reason']}); its own estimate was {show(summary['search_return'])}. "
        f"Proposed by: {proposer_name(summary.get('proposed_by') or summary['found_by'])}."
    )
    if refiners := summary.get("refined_by"):
        words += f" Refined by: {'; '.join(map(proposer_name, refiners))}."
    if share := summary.get("contribution"):
        words += (
            f" The model proposed {share['proposals']:,} policies, which took {share['episodes']:,} episodes and gave "
            f"{share['new_bests']:,} of the run's {share['all_new_bests']:,} new bests."
        )
    return words


def _protections(summary: dict[str, Any]) -> list[Block]:
    """Return a table of the start's protections, all of which the result keeps. An older summary lists none."""
    rows = [[text] for text in summary.get("protections", ())]
    caption = "The policy keeps these conditions and bounds of the controller that the search started from."
    return [Table(["protection"], rows, caption)] if rows else []


def _unfinished_result(leader: dict[str, Any] | None, iterations: list[dict[str, Any]]) -> list[Block]:
    figures = {
        "Held-out return": "not yet",
        "Search's own estimate": show(leader["mean"] if leader else None),
        "Iterations": f"{len(iterations):,}",
    }
    return [Figures(figures), Paragraph("The search's own estimate is the best of many noisy means, so it runs high.")]


def _replays(run: StoredRun, policy: Policy, plant: dict[str, Any]) -> list[Block]:
    """Return the animation and the sensitivity chart, which are all that needs the simulator."""
    lacking = "There is no animation and no sensitivity."
    if "task" not in plant and run.settings["task"].startswith(PYTHON_OBJECT):
        return [Paragraph(f"{lacking} The task was a Python object: give it again with --task, or task= in Python.")]
    seeds = heldout_seeds(run.settings["seed"], REPLAYED_SEEDS).tolist()
    try:
        scorer = load_scorer({str(run.folder): (run, policy)}, **plant)[0]
        return [
            animated_episode(scorer.first_task, policy, seeds[0]),
            *(sensitivity(scorer, policy, seeds) if run.summary else ()),
        ]
    except ReflectRLError as error:
        return [Paragraph(f"{lacking} {error}")]


# For each sweep: the chart's title, its horizontal axis, and the place of the undisturbed loop on it.
SWEEPS = {"gain": ("Gain", "times the plant's gain", 1), "delay": ("Delay", "steps of added delay", 0)}

StressTest = dict[str, Any]


def stress_blocks(stress: StressTest, stored: Mapping[tuple[str, str], StressTest]) -> list[Block]:
    """Return the blocks for a summary's `stress`. `stored` has the journal's tests, by role and scenario."""
    tests = {role: each for role, each in {RESULT: stress, START: stress[START]}.items() if each}
    is_broken = any(case["breaks"] or case["violation_rate"] for case in stress["cases"].values())
    lead = Alert if is_broken or stress["breaks"]["undisturbed"] else Paragraph
    blocks: list[Block] = [lead(stress_wording.verdict(stress)), Paragraph(" ".join(stress_wording.details(stress)))]
    if start := stress[START]:
        blocks.append(
            Paragraph(" ".join(["The start:", stress_wording.verdict(start), *stress_wording.details(start)]))
        )
    caption = (
        f"From {stress_wording.size(*tests.values())}, outside the budget. Travel is how far the commands move in an "
        "episode, in full ranges. The long episodes' figures are for each tenth of them."
    )
    blocks.append(Table(*stress_wording.table(tests if start else {"": stress}), caption))
    for scenario in stress["scenarios"] or [""]:
        if (RESULT, scenario) in stored:
            charts = _charts({role: stored[role, scenario] for role in tests})
            blocks += [Fold(f"In {scenario}", charts)] if len(stress["scenarios"] or ()) > 1 else charts
    return blocks


def _charts(tests: Mapping[str, StressTest]) -> list[Block]:
    """Return the cost against gain and delay in one scenario, and the signals of the result's worst cases."""
    worst = [trace_charts(f"With {name}", traces) for name, traces in tests[RESULT]["traces"].items()]
    return [Columns([_sweep_chart(tests, kind) for kind in SWEEPS]), Columns(worst)]


def _sweep_chart(tests: Mapping[str, StressTest], kind: str) -> Chart:
    """Return each controller's cost over one sweep, with a mark on every trial in which the loop broke."""
    (title, axis, undisturbed), series, broken = SWEEPS[kind], [], []
    for role, test in tests.items():
        trials = sorted([*test["sweep"][kind], [undisturbed, 1.0, not test["breaks"]["undisturbed"]]])
        values, costs = [value for value, _, _ in trials], [min(cost or MAX_COST, MAX_COST) for _, cost, _ in trials]
        series.append(Series(role, values, costs))
        broken += [(value, cost) for value, cost, (_, _, held) in zip(values, costs, trials, strict=True) if not held]
    marks = Series("broken", [value for value, _ in broken], [cost for _, cost in broken], "points", None, LIMIT_COLOUR)
    return Chart(title, axis, f"cost, as a multiple of the undisturbed (drawn up to {MAX_COST})", [*series, marks])
