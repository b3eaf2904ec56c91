"""The summaries that commands print on stdout.

Each leads with its verdict. Then come the warnings, the result itself, the figures behind the verdict, and one line on
what was spent. Bookkeeping is left to `--json` and the report. A summary that an earlier release stored may lack keys.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from reflectrl.base.errors import InputError, command
from reflectrl.base.files import read_text
from reflectrl.cli.display import format_value, printable, say
from reflectrl.evaluation import stress_wording, wording
from reflectrl.jobs import Result
from reflectrl.runs.blocks import show
from reflectrl.runs.stored import StoredRun

Summary = dict[str, Any]
Paragraphs = list[str]  # empty ones are not printed

MAX_PRINTED_PARAMETERS = 24
EARLY_STOPS = {
    "target": "the target was reached",
    "max_seconds": "the time ran out",
    "max_calls": "the model calls ran out",
    "max_tokens": "the tokens ran out",
    "max_cost": "the money ran out",
    "max_env_steps": "the simulator steps ran out",
    "generated_tokens": "the generated tokens ran out",
    "replay_ended": "the recorded replies ran out",
}


def describe_keys(summary: Summary) -> Paragraphs:
    """List each key that has a value on a line of its own."""
    shown = {
        key.replace("_", " "): format_value(value) for key, value in summary.items() if value not in (None, {}, [])
    }
    width = max(map(len, shown))
    return ["\n".join(f"{label:<{width}}  {value}" for label, value in shown.items())]


def print_result(summary: Summary, as_json: bool, describe: Callable[[Summary], Paragraphs] = describe_keys) -> None:
    """Print a summary as `describe` words it, or as JSON with its warnings on stderr."""
    if as_json:
        for warning in summary.get("warnings") or []:
            say(f"Note: {warning}")
        print(json.dumps(summary))
    else:
        print(printable("\n\n".join(filter(None, describe(summary)))))


def describe_run(result: Result) -> Paragraphs:
    """Describe a finished run of any job."""
    jobs = {"search": _search, "reward": _reward, "explore": _explore, "train": _train}
    describe = jobs.get(StoredRun(result.folder).job)
    saved = f"Saved in {result.folder}. See what happened: {command('report', result.folder)}"
    return [*describe(result), saved] if describe else [*describe_keys(result.summary), saved]


def describe_score(score: Summary) -> Paragraphs:
    """Describe the result of `eval`."""
    earned = wording.interval(score["mean_return"], score["ci"])
    verdict = f"On {score['task']}, the controller earns {earned} in {_episodes(score['episodes'], score)}."
    opening = _verdict_and_warnings(verdict, score, score["warnings"])
    return [*opening, *_stress_tests({"": score.get("stress")}), _lines(*_score_details(score))]


def describe_comparison(comparison: Summary) -> Paragraphs:
    """Describe the result of `compare`."""
    header, rows = wording.comparison_table(comparison)
    details = []
    for side in "ab":
        score = comparison[side] | {"by_scenario": None}  # the table shows the scenarios already
        details += [f"{side.upper()} is {score['name']}.", *(f"  {line}" for line in _score_details(score))]
    stress = _stress_tests({side.upper(): comparison[side].get("stress") for side in "ab"})
    return [comparison["verdict"], _warnings(comparison["warnings"]), _table(header, rows), *stress, _lines(*details)]


def _stress_tests(tests: dict[str, Summary | None]) -> Paragraphs:
    """Describe the labelled stress tests of `eval` or `compare` in full, if there are any."""
    run = {label: test for label, test in tests.items() if test}
    if not run:
        return []
    verdicts = [
        _lines(f"Stress test{label and f' of {label}'}: {stress_wording.verdict(test)}", *stress_wording.details(test))
        for label, test in run.items()
    ]
    note = f"From {stress_wording.size(*run.values())}. Travel is how far the commands move, in full ranges."
    return [*verdicts, _lines(_table(*stress_wording.table(run)), note)]


def _stress_of_search(summary: Summary) -> str:
    """Describe a search's stress test briefly. Its table is in the report."""
    if not (stress := summary.get("stress")):
        return "This search had no stress test. `eval --stress` runs one." if summary.get("margins") else ""
    tests = {label: test for label, test in {"The result": stress, "The start": stress["start"]}.items() if test}
    return _lines(
        f"Stress test: {stress_wording.verdict(stress)}",
        *(f"  {label}: {' '.join(stress_wording.details(test))}" for label, test in tests.items()),
        f"  From {stress_wording.size(*tests.values())}, outside the budget. `eval --stress` plays up to 10 seeds.",
    )


def _search(result: Result) -> Paragraphs:
    summary = result.summary
    score = {key.removeprefix("heldout_"): value for key, value in summary.items() if key.startswith("heldout_")}
    warnings, references = summary.get("warnings", []), []
    if score.get("failure"):
        verdict, *warnings = warnings
    elif score["return"] is None:
        verdict = f"The controller has no held-out score. It earned {show(summary['search_return'])} in the search."
    else:
        earned = wording.interval(score["return"], score["ci"])
        verdict = f"The controller earns {earned} on {_episodes(score['episodes'], score, 'held-out episode')}."
        references = [
            f"{name} {wording.reference(summary[key])}." for key, name in wording.REFERENCES.items() if summary.get(key)
        ]
        verdict = " ".join([verdict, *references[:1]])
    protections = [f"  {text}" for text in summary.get("protections") or []]
    short = summary.get("program_without_observer")
    return [
        *_verdict_and_warnings(verdict, score, warnings),
        _stress_of_search(summary),
        _controller(result),
        _lines("The best short program, which has no observer:", "", short.rstrip()) if short else "",
        _lines("It keeps these protections of the start:", *protections) if protections else "",
        _lines(
            *references[1:],
            *_score_details(score),
            *_margins(summary.get("margins")),
            *filter(None, [summary.get("on_bad_reading")]),
            _spent(summary, _count(summary["episodes"], "episode")),
        ),
    ]


def _margins(margins: Summary | None) -> list[str]:
    """Return a line with the margins that a search asked for, if it had any."""
    if not margins:
        return []
    asked = ",".join(f"{name}={margins[name]:g}" for name in ("gain", "delay", "offset"))
    return [f"Searched with --margins {asked}. The held-out return is the undisturbed plant's."]


def _controller(result: Result) -> str:
    """Return a search's policy as text, with every digit: rounded, it would not be the policy that was scored."""
    if program := result.summary.get("program"):
        return str(program).rstrip()
    if len(result.params) <= MAX_PRINTED_PARAMETERS:
        try:
            return result.policy.describe()
        except InputError as error:
            return str(error)
    return f"The {result.policy_class} policy has {len(result.params):,} parameters, which are in policy.json."


def _reward(result: Result) -> Paragraphs:
    summary, verdict, code = result.summary, [], ""
    warnings = list(summary.get("warnings", []))
    if "heldout_return" in summary:
        earned = wording.interval(summary["heldout_return"], summary["heldout_ci"])
        verdict.append(f"The policy that {summary['learner']} trained earns {earned} on held-out episodes.")
    if summary["method"] == "prof":
        aside = (
            "" if summary["heldout_score"] is None else f", and {show(summary['heldout_score'])} on those kept aside"
        )
        verdict.append(f"The reward's dominance score, from 0 to 1, is {show(summary['score'])} on the logs{aside}.")
        warnings += ["Every reward did much worse on the episodes kept aside. Do not trust this one."] * summary[
            "gaming"
        ]
        code = _file_text(result.folder / "reward.py")
    elif summary["method"] != "bc":
        verdict.append(f"The logs are labelled by {summary['method']}, in relabelled.npz.")
    if summary.get("spearman") is not None:
        verdict.append(f"The rank correlation with the episodes' true returns is {show(summary['spearman'])}.")
    if "learner" in summary and "heldout_return" not in summary:
        verdict.append(f"The policy that {summary['learner']} trained has no score, since no --env was given.")
    work = [_count(summary["updates"], "training update")] if "updates" in summary else []
    return [" ".join(verdict), _warnings(warnings), code, _spent(summary, *work)]


def _explore(result: Result) -> Paragraphs:
    summary = result.summary
    after, prompt, best = (
        _share(summary["heldout_after"], summary["heldout_ci"]),
        summary["prompt"],
        summary["best_prompt"],
    )
    verdict = f'Under "{prompt}", the policy succeeds in {after} of held-out episodes'
    trained = summary["method"] != "discovery-only"
    verdict += f", against {_share(summary['heldout_before'])} before training." if trained else ". It was not trained."
    found = []
    if summary["prompts_tried"]:
        found.append(
            f"The pool holds {summary['pool_size']:,} of the {_count(summary['prompts_tried'], 'prompt')} tried."
        )
    if best is not None:
        found.append(f'The best is "{best}".')
    if summary["heldout_best_prompt"] is not None:
        found.append(f"It succeeds in {_share(summary['heldout_best_prompt'])} of held-out episodes.")
    return [verdict, " ".join(found), _spent(summary, _count(summary["episodes"], "episode"))]


def _train(result: Result) -> Paragraphs:
    summary = result.summary
    verdict = "The model has no held-out score."
    if summary["heldout_after"] is not None:
        solved = _share(summary["heldout_after"], summary["heldout_ci"])
        verdict = f"The model solves {solved} of {_count(summary['heldout_problems'], 'held-out problem')}"
        verdict += f", against {_share(summary['heldout_before'])} before training." if summary["steps"] else "."
        before, after = show(summary["heldout_reward_before"]), show(summary["heldout_reward_after"])
        if summary["heldout_reward_after"] != summary["heldout_after"]:  # the task gives partial rewards
            verdict += f" Its mean reward went from {before} to {after}." if summary["steps"] else f" It earns {after}."
    if by_set := summary.get("heldout_by_set"):
        verdict += f" By set: {', '.join(f'{name} {_share(share)}' for name, share in by_set.items())}."
    if probe := summary.get("probe"):
        from reflectrl.r3l.sections import probe_verdict  # imports SciPy, which --help must not wait for

        verdict += f" {probe_verdict(probe)}"
    checkpoint = result.folder / "checkpoint"
    work = [_count(summary["steps"], "step"), _count(summary["episodes"], "episode")]
    work.append(_count(summary["generated_tokens"], "generated token"))
    return [verdict, f"The model is in {checkpoint}." if checkpoint.exists() else "", _spent(summary, *work)]


def _verdict_and_warnings(verdict: str, score: Summary, warnings: list[str]) -> Paragraphs:
    """Add to a verdict whether the limits held. If one broke or was never tested, that comes before the return."""
    on_limits = [warning for warning in warnings if warning.startswith("The limit")]
    tally = score.get("violations")
    held = [f"The limits held in all {tally['episodes']:,} episodes."] if tally and not tally["count"] else []
    sentences = [*on_limits, verdict] if on_limits else [verdict, *held]
    return [" ".join(sentences), _warnings([warning for warning in warnings if warning not in on_limits])]


def _score_details(score: Summary) -> list[str]:
    """Return a line each on the scenarios, the limits, the simulator's failures and the sample, where there are any."""
    topics: dict[str, tuple[str, Callable[[Summary], str]]] = {
        "by_scenario": ("By scenario", lambda means: ", ".join(f"{name} {show(mean)}" for name, mean in means.items())),
        "violations": ("Violations", wording.violations),
        "failures": ("Failures", wording.failures),
        "sample": ("Sample", wording.sample),
    }
    return [f"{label}: {describe(score[key])}." for key, (label, describe) in topics.items() if score.get(key)]


def _spent(summary: Summary, *work: str) -> str:
    """Return one line with the job's own `work`, the model calls, and the reason for an early stop."""
    parts = list(work)
    if calls := summary.get("model_calls"):
        tokens = _count(summary["prompt_tokens"] + summary["completion_tokens"], "token")
        cost = "" if summary["cost"] is None else f", costing {show(summary['cost'])}"
        parts.append(f"{_count(calls, 'model call')} ({tokens}{cost})")
    reason = EARLY_STOPS.get(summary.get("stop_reason", ""))
    return f"Spent: {', '.join(parts) or 'no model calls'}{f'; stopped because {reason}' if reason else ''}."


def _file_text(path: Path) -> str:
    return read_text(path).rstrip() if path.is_file() else ""


def _episodes(count: int, score: Summary, noun: str = "episode") -> str:
    scenarios = len(score.get("by_scenario") or ())
    return _count(count, noun) + (f" for each of {scenarios} scenarios" if scenarios > 1 else "")


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _share(share: float, interval: list[float] | None = None) -> str:
    mean, *ends = (f"{100 * each:.3g}%" for each in [share, *(interval or ())])
    return f"{mean} (95% interval {' to '.join(ends)})" if ends else mean


def _warnings(warnings: list[str]) -> str:
    return _lines(*(f"Warning: {warning}" for warning in warnings))


def _lines(*lines: str) -> str:
    return "\n".join(lines)


def _table(header: list[str], rows: list[list[Any]]) -> str:
    lines = [[show(cell) for cell in row] for row in (header, *rows)]
    first, *others = (max(map(len, column)) for column in zip(*lines, strict=True))
    return _lines(*("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in lines))
