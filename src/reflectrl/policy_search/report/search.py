"""The page of a search: the result, the learning curve, the policy and each iteration."""

import re
from collections import defaultdict
from statistics import fmean
from typing import Any

from reflectrl.errors import InputError
from reflectrl.policies.policy import Policy
from reflectrl.policies.storage import load_policy, policy_from_json
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.report.iterations import iteration_blocks, shorten
from reflectrl.rollouts.scoring import animation, heldout_seeds
from reflectrl.runs.blocks import Block, Chart, Code, Columns, Figures, Paragraph, Picture, Section, Series, Table
from reflectrl.runs.numbers import show
from reflectrl.runs.settings import PYTHON_OBJECT
from reflectrl.runs.stored import StoredRun
from reflectrl.tasks.loading import load_task
from reflectrl.tasks.spaces import Layout

PAGE_BYTES = 8_500_000  # for the animation and the iterations together
MAX_ANIMATION_BYTES = 4_000_000
MAX_FORMULA_BYTES = 100_000
MAX_TABLE_ROWS = 1000
# The order fixes the colours, so that they mean the same on every page.
PROPOSERS = {
    "search": "model, searching",
    "critic": "model, as critic",
    "cma": "CMA-ES",
    "ars": "ARS",
    "planner": "planner",
    "warm-up": "warm-up",
    "random": "random",
    "nes": "natural evolution",
    "evidence": "replayed for the critic",
}


def sections(run: StoredRun) -> list[Section]:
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
    film = _film(run, policy) if policy else None
    room = PAGE_BYTES - (len(film.content) * 4 // 3 if isinstance(film, Picture) else 0)

    found = [
        Section("Result", _result(summary) if summary else _so_far(leader, entries["iteration"])),
        Section("Learning curve", [_curve(run)]),
    ]
    if policy and film:
        shown = [Columns([_formula(policy), film])] if isinstance(film, Picture) else [_formula(policy), film]
        found.append(Section("Policy" if summary else "Best policy so far", shown))
    return [*found, Section("Iterations", iteration_blocks(run, entries["iteration"], candidates, room))]


def _result(summary: dict[str, Any]) -> list[Block]:
    interval = summary["heldout_ci"]
    figures = {
        "Held-out return": show(summary["heldout_return"]),
        "95% interval": " to ".join(map(show, interval)) if interval else show(None),
        "Search's own estimate": show(summary["search_return"]),
        "Episodes": f"{summary['episodes']:,}",
        "Model calls": f"{summary['model_calls']:,}",
        "Found by": PROPOSERS.get(summary["found_by"], summary["found_by"]),
    }
    if summary["heldout_return"] is None:
        words = f"There is no held-out score: {summary.get('heldout_failure', 'no held-out episodes were asked for')}."
    else:
        words = f"Held out: the mean of {summary['heldout_episodes']:,} episodes on seeds that the search never saw."
    words += f" Stop reason: {summary['stop_reason']}."
    if share := summary.get("contribution"):
        words += (
            f" The model proposed {share['proposals']:,} policies, which took {share['episodes']:,} episodes and gave "
            f"{share['new_bests']:,} of the run's {share['all_new_bests']:,} new bests."
        )
    return [Figures(figures), Paragraph(words)]


def _so_far(leader: dict[str, Any] | None, iterations: list[dict[str, Any]]) -> list[Block]:
    figures = {
        "Held-out return": "not yet",
        "Search's own estimate": show(leader["mean"] if leader else None),
        "Iterations": f"{len(iterations):,}",
    }
    return [Figures(figures), Paragraph("The search's own estimate is the best of many noisy means, so it runs high.")]


def _curve(run: StoredRun) -> Chart:
    points: dict[str, list[tuple[int, float]]] = {proposer: [] for proposer in PROPOSERS}
    best: list[tuple[int, float]] = []
    episodes = 0
    for entry in run.entries("evaluation", "iteration"):
        data = entry["data"]
        if entry["kind"] == "iteration":
            episodes = data["episodes"]  # also counts the episodes of failed policies, which have no returns
            best += [] if data["best"] is None else [(episodes, data["best"])]
            continue
        for proposer, result in zip(data["proposers"], data["results"], strict=True):
            if result["returns"]:
                episodes += len(result["returns"])
                points.setdefault(proposer, []).append((episodes, fmean(result["returns"])))
    series = [
        Series(PROPOSERS.get(proposer, proposer), [x for x, _ in pairs], [y for _, y in pairs], "points")
        for proposer, pairs in points.items()
    ]
    series.append(Series("best so far", [x for x, _ in best], [y for _, y in best], "steps"))
    return Chart("Each evaluation, by who proposed the policy", "episodes", "mean return", series)


def _formula(policy: Policy) -> Block:
    form = policy.form
    if not isinstance(form, TableForm):
        # One term to a line.
        formula = re.sub(r" (?=[-+] \d)|(?<= =) ", "\n    ", policy.describe())
        return Code(shorten(formula, MAX_FORMULA_BYTES), f"{form.kind}, {form.size:,} parameters")
    rows = [
        [form.state_name(state), form.action_name(entry)] for state, entry in enumerate(policy.params[:MAX_TABLE_ROWS])
    ]
    rest = f"The first {len(rows):,} of {form.size:,} states; policy.json has all." if len(rows) < form.size else ""
    return Table(["state", "action"], rows, rest)


def _film(run: StoredRun, policy: Policy) -> Picture | Paragraph:
    if run.settings["task"].startswith(PYTHON_OBJECT):
        return Paragraph("There is no animation, because the task was a Python object.")
    try:
        task = load_task(run.settings["task"], kwargs=run.settings["env_kwargs"], max_steps=run.settings["max_steps"])
        content = animation(task, policy, int(heldout_seeds(run.settings["seed"], 1)[0]))
    except InputError as error:
        return Paragraph(f"There is no animation. {error}")
    if content is None:
        return Paragraph("There is no animation, because the task gave no frames.")
    if len(content) > MAX_ANIMATION_BYTES:
        return Paragraph("The animation is too large for this page. `reflectrl eval --video` writes it to a file.")
    return Picture(content, "The first held-out episode.", "image/gif")
