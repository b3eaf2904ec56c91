"""Testing exported C before it is written: its self-check, and its score on the simulator beside Python's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from reflectrl.base.errors import InputError, ReflectRLError
from reflectrl.evaluation.loading import load_policies, seed_range
from reflectrl.evaluation.scorer import Figures, Scorecard, Scorer
from reflectrl.exporting.c_files import CFiles
from reflectrl.exporting.library import LibraryForm, build_library, run_self_check, with_state_size
from reflectrl.exporting.vectors import EPISODES, Vectors
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.scoring import heldout_seeds
from reflectrl.runs.blocks import show
from reflectrl.runs.stored import RECORD, StoredRun

DEFAULT_EPISODES = 100


@dataclass
class Findings:
    """What the tests of an export found. Notes are shown to the user, and any fault stops the export."""

    notes: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the ways in which the C differs from the policy


@dataclass(frozen=True)
class Simulator:
    """The task on which the C is scored, and the seeds of its episodes."""

    scorer: Scorer
    seeds: Sequence[int]

    def observations(self, policy: Policy) -> list[np.ndarray]:
        """Play the policy on the first few seeds, and return each episode's observations."""
        with self.scorer.opened(self.scorer.variants[0]) as backend:
            [episodes] = backend().evaluate([policy], self.seeds[:EPISODES], record=True)
        return [path.observations[:-1] for path in episodes.trajectories if len(path.rewards)]


def find_simulator(source: Path, episodes: int | None, plant: dict[str, Any], findings: Findings) -> Simulator | None:
    """Return the simulator of a run, with its held-out seeds, or None if there is none to use.

    A simulator that cannot be loaded is only noted, unless the user named it.
    """
    run = StoredRun(source) if (source / RECORD).exists() else None
    summary = (run and run.summary) or {}
    episodes = (summary.get("heldout_episodes") or DEFAULT_EPISODES) if episodes is None else episodes
    if not episodes:
        return None
    seeds = seed_range(0, episodes)
    if run and run.job == "search":
        first = summary.get("heldout_first_seed") or int(heldout_seeds(run.settings["seed"], 1)[0])
        seeds = seed_range(first, episodes)
    try:
        loaded = load_policies([source], **plant)
    except ReflectRLError as error:
        if any(value is not None for name, value in plant.items() if name != "fail_safe"):
            raise
        findings.notes.append(f"The simulator was not run: {error}")
        return None
    findings.notes += loaded.warnings
    return Simulator(loaded.scorer, seeds)


def check_exported_c(
    files: CFiles, vectors: Vectors, simulator: Simulator | None, compiler: list[str], folder: Path, findings: Findings
) -> None:
    """Compile the C in `folder`, run its self-check, score it beside Python, and add to `findings`."""
    library = build_library(compiler, files.texts(vectors) | with_state_size(files.stem, files.prefix), folder)
    wrong, steps = run_self_check(library, files.prefix), len(vectors.firsts)
    if wrong:
        findings.faults.append(f"The C differs from Python on {wrong} of {steps} test vectors.")
    else:
        findings.notes.append(f"Compiled with {compiler[0]}: it matches Python on all {steps} test vectors.")
    if vectors.missed_lines:
        lines = ", ".join(map(str, vectors.missed_lines))
        findings.notes.append(f"No test vector takes both sides of the test in line {lines}.")
    if simulator:
        form = files.policy.form
        in_c = Policy(LibraryForm(form.observation, form.action, str(library), files.prefix, files.real), [])
        _compare(simulator.scorer.score({"C": in_c, "Python": files.policy}, simulator.seeds), findings)


def _is_more_often(in_c: Figures, in_python: Figures) -> bool:
    """Return whether the C fails, or breaks a limit, in more episodes than Python.

    In a chaotic plant, rounding changes episodes in both directions. Then the excess must pass a sign test.
    """
    worse, better = (len({*one["seeds"]} - {*other["seeds"]}) for one, other in ((in_c, in_python), (in_python, in_c)))
    return worse - better > (2 * (worse + better) ** 0.5 if better else 0)


def _compare(cards: dict[str, Scorecard], findings: Findings) -> None:
    """Add both scores to the notes, and a fault for each way in which the C does worse or differs."""
    in_c, in_python = cards["C"], cards["Python"]
    if in_python.failure:
        raise InputError(f"the policy has no score in Python, because {in_python.failure}")
    if in_c.failure:
        findings.faults.append(f"The C has no score, because {in_c.failure}.")
        return
    figures = {name: card.figures() for name, card in cards.items()}
    scores = ", ".join(f"{name} {each['return']:.6g}" for name, each in figures.items())
    findings.notes.append(f"Held-out return over {in_c.returns.size} episodes of the simulator: {scores}.")
    findings.notes += in_python.notes
    if in_c.limits:
        shares = ", ".join(f"{name} {each['violation_rate']:.0%}" for name, each in figures.items())
        findings.notes.append(f"Episodes that break a limit: {shares}.")
        tallies = [each["violations"] or {"seeds": [], "margins": {}} for each in figures.values()]
        broken = [{text for text, least in each["margins"].items() if (least or 0) < 0} for each in tallies]
        if _is_more_often(*tallies) or broken[0] - broken[1]:
            which = ", ".join(sorted(broken[0] - broken[1] or broken[0])) or "a limit"
            findings.faults.append(
                f"The C breaks {which} where Python keeps it. Episodes that break a limit: {shares}."
            )
    if _is_more_often(*(each["failures"] or {"seeds": []} for each in figures.values())):
        findings.faults.append(f"The C fails where Python does not: {figures['C']['failures']['cause']}.")
    lead = in_c.against(in_python)
    # Rounding alone may move a score a little, or, in a chaotic plant, anywhere within its noise.
    if lead and not (lead["ci"] and lead["ci"][0] <= 0 <= lead["ci"][1]):
        spread = max(abs(figures["Python"]["return"]), float(np.nanstd(in_python.returns)))
        if abs(lead["difference"]) > 1e-3 * spread:
            findings.faults.append(f"The C's return differs from Python's by {show(lead['difference'])}.")
