"""The policy itself: its text, a film of it, and for a program where it came from."""

import difflib
import re
from typing import Any

from reflectrl.policies.policy import Policy
from reflectrl.policies.program import ProgramForm
from reflectrl.policies.table import TableForm
from reflectrl.policy_search.report.curve import proposer_name
from reflectrl.policy_search.report.iterations import shorten
from reflectrl.rollouts.scoring import animation
from reflectrl.runs.blocks import Block, Chart, Code, Fold, Paragraph, Picture, Series, Table
from reflectrl.runs.numbers import show
from reflectrl.tasks.task import Task

MAX_ANIMATION_BYTES = 4_000_000
MAX_TEXT_BYTES = 100_000
MAX_TABLE_ROWS = 1000
MAX_ANCESTORS, MAX_STEP_BYTES = 40, 8000

Candidate = dict[str, Any]  # a journal entry's data, with its policy loaded


def policy_text(policy: Policy) -> Block:
    form = policy.form
    if isinstance(form, ProgramForm):
        title = f"program, {_lines(policy)} lines, {form.size:,} constants"
        return Code(shorten(policy.describe(), MAX_TEXT_BYTES), title)
    if not isinstance(form, TableForm):
        term_to_a_line = re.sub(r" (?=[-+] \d)|(?<= =) ", "\n    ", policy.describe())
        return Code(shorten(term_to_a_line, MAX_TEXT_BYTES), f"{form.kind}, {form.size:,} parameters")
    rows = [
        [form.state_name(state), form.action_name(entry)] for state, entry in enumerate(policy.params[:MAX_TABLE_ROWS])
    ]
    rest = f"The first {len(rows):,} of {form.size:,} states; policy.json has all." if len(rows) < form.size else ""
    return Table(["state", "action"], rows, rest)


def film(task: Task, policy: Policy, seed: int) -> Picture | Paragraph:
    content = animation(task, policy, seed)
    if content is None:
        return Paragraph("There is no animation, because the task gave no frames.")
    if len(content) > MAX_ANIMATION_BYTES:
        return Paragraph("The animation is too large for this page. `reflectrl eval --video` writes it to a file.")
    return Picture(content, f"The episode of seed {seed}.", "image/gif")


def lineage(policy: Policy, candidates: dict[int, Candidate]) -> list[Block]:
    """Each step from the program's first ancestor, and how all the programs that were tried compare."""
    if not isinstance(policy.form, ProgramForm):
        return []
    blocks: list[Block] = []
    earlier = None
    for step in _ancestors(policy, candidates)[-MAX_ANCESTORS:]:
        text = step["policy"].describe()
        change = text if earlier is None else _diff(earlier, text)
        reason = [Paragraph(shorten(step["reason"], MAX_STEP_BYTES))] if step["reason"] else []
        title = f"{len(blocks) + 1}. {proposer_name(step['proposer'])}"
        title += "" if step["mean"] is None else f" · mean {show(step['mean'])} over {step['count']:,} episodes"
        blocks.append(Fold(title, [*reason, Code(shorten(change, MAX_STEP_BYTES), diff=earlier is not None)]))
        earlier = text
    return [*blocks, _score_against_size(policy, candidates)]


def _ancestors(policy: Policy, candidates: dict[int, Candidate]) -> list[Candidate]:
    """Oldest first. Of one proposer's successive retunings, only the last."""
    chain: list[Candidate] = []
    step = next((one for one in candidates.values() if one["policy"].identity == policy.identity), None)
    while step:
        parent = candidates.get(step.get("parent", -1))
        is_retuned = chain and (chain[-1]["proposer"], chain[-1]["policy"].form) == (
            step["proposer"],
            step["policy"].form,
        )
        if not (is_retuned and parent):
            chain.append(step)
        step = parent
    return chain[::-1]


def _diff(before: str, after: str) -> str:
    lines = list(difflib.unified_diff(before.splitlines(), after.splitlines(), lineterm=""))
    return "\n".join(lines[2:]) or "Nothing was changed."


def _score_against_size(policy: Policy, candidates: dict[int, Candidate]) -> Chart:
    scored = [one for one in candidates.values() if one["mean"] is not None]
    # Of each structure, the version with the most episodes behind it: the best mean would be the luckiest.
    by_form = {one["policy"].form: one for one in sorted(scored, key=lambda one: one["count"])}
    programs = [one for form, one in by_form.items() if isinstance(form, ProgramForm)]
    groups = {
        "others": [one for one in programs if one["policy"].form != policy.form],
        "the result": [one for one in programs if one["policy"].form == policy.form],
    }
    series = [
        Series(label, [_lines(one["policy"]) for one in group], [one["mean"] for one in group], "points", colour=colour)
        for (label, group), colour in zip(groups.items(), (5, 0), strict=True)
    ]
    return Chart("Score against size, for each structure", "lines", "mean return in the search", series)


def _lines(policy: Policy) -> int:
    return sum(line.strip()[:1] not in ("", "#") for line in policy.describe().splitlines())
