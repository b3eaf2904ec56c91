"""The sections of a reward run's report."""

import difflib
from typing import Any

from reflectrl.prof.ranking import QUANTILES, Candidate
from reflectrl.runs.blocks import Block, Chart, Code, Columns, Figures, Fold, Paragraph, Section, Series, Table
from reflectrl.runs.stored import StoredRun

FIGURES = {
    "score": "dominance score",
    "heldout_score": "score on held-out data",
    "spearman": "rank correlation with the true return",
    "heldout_return": "policy's held-out return",
}


def sections(run: StoredRun) -> list[Section]:
    """Return the report's sections from the journal and the summary. The run may be unfinished."""
    entries = {entry["number"]: entry for entry in run.data("candidate")}
    scored = [Candidate.from_entry(entry) for entry in entries.values() if "rejection" not in entry]
    best = max(scored, key=lambda candidate: candidate.rank, default=None)
    parts = {
        "Result": _result(run.summary or {}, run.data("data"), best),
        "The expert against data and noise": _dominance(entries[best.number]) if best else [],
        "Against the true reward": [block for judged in run.data("judged") for block in _truth(judged)],
        "Candidates": _candidates(list(entries.values()), best),
        **{f"Round {each['round']}": _round(each, entries, scored) for each in run.data("round")},
        "Training": _training(run.data("training")),
    }
    return [Section(title, blocks) for title, blocks in parts.items() if blocks]


def _result(summary: dict[str, Any], data: list[dict[str, Any]], best: Candidate | None) -> list[Block]:
    figures = {label: f"{summary[key]:,.4g}" for key, label in FIGURES.items() if summary.get(key) is not None}
    blocks: list[Block] = [Figures(figures)] if figures else []
    blocks += [Paragraph(f"The data: {x['transitions']:,} transitions in {x['episodes']:,} episodes.") for x in data]
    if best:
        title = f"reward.py, found by {summary['found_by']}" if summary else "The best so far"
        blocks.append(Code(best.source, f"{title} (candidate {best.number})"))
    if "reward_scale" in summary:
        scale, offset = summary["reward_scale"], summary["reward_offset"]
        blocks.append(Paragraph(f"reward.py multiplies this by {scale:.4g} and adds {offset:.4g}, as the labels do."))
    return blocks


def _dominance(entry: dict[str, Any]) -> list[Block]:
    """Chart a candidate's returns on the logs and on the noisy copies against the expert's."""
    shares = (100 * QUANTILES).tolist()

    def chart(title: str, y_label: str, label: str, quantiles: list[float], expert: float) -> Chart:
        series = [Series(label, shares, quantiles), Series("expert", [0, 100], [expert, expert])]
        return Chart(title, f"percentile of the {label}", y_label, series)

    fitted = entry["fitted"]
    return [
        Paragraph(
            f"Under the best reward the expert matches or beats {fitted['data']:.1%} of the logged episodes, and "
            f"beats {fitted['noise']:.1%} of its noisy copies. The score is the mean of the two."
        ),
        Columns(
            [
                chart("Logged episodes", "return", "episodes", entry["data_quantiles"], entry["expert_return"]),
                chart("Noisy copies", "return, less the expert's", "copies", entry["noise_quantiles"], 0),
            ]
        ),
    ]


def _truth(judged: dict[str, Any]) -> list[Block]:
    points = Series("episodes", judged["true"], judged["learned"], "points")
    return [
        Paragraph("The data holds true rewards. They were first read when the labels were finished."),
        Chart("Each episode's return", "true return", "return under the labels", [points]),
    ]


def _candidates(entries: list[dict[str, Any]], best: Candidate | None) -> list[Block]:
    if not entries:
        return []
    rows = []
    programs: list[Block] = []
    for entry in entries:
        origin = entry["author"] + (f", from {entry['parent']}" if entry["parent"] else "")
        halves = [(entry.get(sample) or {}).get(half) for sample in ("fitted", "heldout") for half in ("data", "noise")]
        if "rejection" in entry:
            score, agreement, status = None, None, "rejected"
        else:
            score, agreement = (entry["fitted"]["data"] + entry["fitted"]["noise"]) / 2, entry["fitted"]["agreement"]
            status = "gaming" if entry["gaming"] else "best" if best and entry["number"] == best.number else ""
        rows.append([entry["number"], entry["round"], origin, status, score, *halves[:2], agreement, *halves[2:]])
        verdict = f"Rejected: {entry['rejection']}." if "rejection" in entry else f"Score {score:.3f}."
        programs += [Paragraph(f"Candidate {entry['number']} ({origin}). {verdict}"), Code(entry["source"])]
    header = [
        "no.",
        "round",
        "author",
        "status",
        "score",
        "data",
        "noise",
        "agreement",
        "held-out data",
        "held-out noise",
    ]
    return [Table(header, rows), Fold("Every program, and why any was rejected", programs)]


def _round(facts: dict[str, Any], entries: dict[int, dict[str, Any]], scored: list[Candidate]) -> list[Block]:
    """Show a round's criticism, and how its best program differs from the one that it refined."""
    before = entries[facts["best"]]
    blocks: list[Block] = []
    if facts["loss"] or facts["gradient"]:
        loss = Code(facts["loss"], f"Loss: why {facts['best']} beats {facts['worst']}")
        blocks.append(Columns([loss, Code(facts["gradient"], "Gradient: what to edit")]))
    revisions = [candidate for candidate in scored if candidate.round == facts["round"]]
    if not revisions:
        return [*blocks, Paragraph("This round has no new valid program.")]
    after = max(revisions, key=lambda candidate: candidate.rank)
    names = f"candidate {before['number']}", f"candidate {after.number}"
    diff = difflib.unified_diff(before["source"].splitlines(), after.source.splitlines(), *names, lineterm="", n=99)
    earlier = Candidate.from_entry(before)
    verdict = "It takes the lead." if after.rank > earlier.rank else "The earlier one stays ahead."
    new, old = (f"{x.fitted.score:.3f} with an agreement of {x.fitted.agreement:.2f}" for x in (after, earlier))
    text = f"The round's best scores {new}, against {old} before. {verdict}"
    return [*blocks, Paragraph(text), Code("\n".join(diff), diff=True)]


def _training(stretches: list[dict[str, Any]]) -> list[Block]:
    if not stretches:
        return []
    series = []
    for name in stretches[0]["losses"]:
        losses = {each["updates"]: each["losses"][name] for each in stretches if name in each["losses"]}
        series.append(Series(name, list(losses), list(losses.values()), style="line" if len(losses) > 1 else "points"))
    return [Chart("Losses at each checkpoint", "updates", "loss on one batch", series)]
