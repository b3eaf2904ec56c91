"""The report's sections for an `explore` run, finished or not."""

from pathlib import Path
from typing import Any

from reflectrl.pde.discovery import FRAMES
from reflectrl.runs.blocks import Block, Chart, Code, Columns, Figures, Fold, Paragraph, Picture, Section, Series, Table
from reflectrl.runs.stored import StoredRun

MAX_ILLUSTRATED_PROMPTS = 100
DEMO_NOTE = (
    "The demo's weakness is constructed: its policy was cloned from demonstrations in which "
    '"put the ball" always came with the wrong delivery.'
)


def sections(run: StoredRun) -> list[Section]:
    """Return the sections on the result, the prompts tried and the training, as far as the run has got."""
    data: dict[str, list[dict[str, Any]]] = {
        kind: [] for kind in ("explore_task", "heldout", "prompt_trial", "pool", "transfer")
    }
    for entry in run.entries(*data):
        data[entry["kind"]].append(entry["data"])
    pool = data["pool"][0] if data["pool"] else None
    found = [Section("Result", [Paragraph("The run has not scored the policy yet.")])]
    if data["heldout"]:
        found = [_result(run, data["explore_task"][0]["prompt"], data["heldout"][0]["success"], pool, data["transfer"])]
    if data["prompt_trial"] or pool:
        found.append(_discovery(run, data["prompt_trial"], pool))
    if data["transfer"]:
        found.append(_training(data["transfer"]))
    return found


def _result(
    run: StoredRun, prompt: str, before: float, pool: dict[str, Any] | None, stretches: list[dict[str, Any]]
) -> Section:
    summary = run.summary or {}
    figures = {"Success before": f"{before:.1%}"}
    if stretches:
        latest = {"Success after" if summary else "Success so far": f"{stretches[-1]['heldout']:.1%}"}
        figures = latest | figures | {"Episodes": f"{stretches[-1]['episodes']:,}"}
    if summary.get("heldout_best_prompt") is not None:
        figures["Under the best new prompt"] = f"{summary['heldout_best_prompt']:.1%}"
    if pool:
        figures["Spent on discovery"] = f"{pool['episodes']:,} episodes"
        figures["Prompts admitted"] = f"{len(_admitted(run, pool))} of {len(pool['candidates'])}"
    text = f'Success is measured under the original prompt, "{prompt}", on {run.settings["heldout_episodes"]} episodes '
    blocks: list[Block] = [Figures(figures), Paragraph(text + "whose seeds neither stage saw.")]
    if pool and not _admitted(run, pool):
        consequence = "Training used all proposals instead." if pool["trained_on"] else "Training is plain PPO."
        blocks.append(Paragraph(f"The pool is empty: no prompt was admitted. {consequence if stretches else ''}"))
    if run.settings["task"] == "demo":
        blocks.append(Paragraph(DEMO_NOTE))
    if stretches:
        # The weights are frozen during discovery, so the curve is flat until its episodes are spent.
        start = [0, pool["episodes"]] if pool else [0]
        x = [*start, *(stretch["episodes"] for stretch in stretches)]
        y = [*[before] * len(start), *(stretch["heldout"] for stretch in stretches)]
        curve = Series("held out", x, y)
        blocks.append(Chart("Success under the original prompt", "episodes, discovery included", "success", [curve]))
    return Section("Result", blocks)


def _admitted(run: StoredRun, pool: dict[str, Any]) -> list[dict[str, Any]]:
    return [each for each in pool["candidates"] if each["successes"] / each["episodes"] > run.settings["threshold"]]


def _discovery(run: StoredRun, trials: list[dict[str, Any]], pool: dict[str, Any] | None) -> Section:
    tried = [trial | trial["outcome"] for trial in trials] or (pool["candidates"] if pool else [])
    admitted = _admitted(run, {"candidates": [each for each in tried if each.get("round") != 0]})
    rows = [
        [
            each["prompt"],
            _score(each),
            "original" if each.get("round") == 0 else "yes" if each in admitted else "no",
            each["summary"],
        ]
        for each in tried
    ]
    model = (pool or {}).get("model") or "the model"
    caption = f"Proposals and summaries are by {model}, and a summary may be wrong. Success is the environment's."
    blocks: list[Block] = [Table(["Prompt", "Successes", "Admitted", "Summary"], rows, caption)]
    if trials and admitted:
        best = max(admitted, key=lambda each: each["successes"])
        pair = [*_frames(run, tried[0], "Original"), *_frames(run, best, "Best")]
        blocks = [Columns(pair), *blocks] if pair else blocks
    for each in tried[: min(len(trials), MAX_ILLUSTRATED_PROMPTS)]:
        details = [*_frames(run, each, "First episode"), Code("\n".join(each["traces"]), "Its episodes in words")]
        blocks.append(Fold(f'Round {each["round"]}: "{each["prompt"]}", {_score(each)}', details))
    return Section("Prompts tried", blocks)


def _frames(run: StoredRun, tried: dict[str, Any], label: str) -> list[Block]:
    sheets = [run.folder / FRAMES / Path(name).name for name in tried["images"][:1]]
    return [Picture(sheet.read_bytes(), f'{label}: "{tried["prompt"]}"') for sheet in sheets if sheet.is_file()]


def _score(tried: dict[str, Any]) -> str:
    return f"{tried['successes']} of {tried['episodes']}"


def _training(stretches: list[dict[str, Any]]) -> Section:
    updates = [update for stretch in stretches for update in stretch["updates"]]

    def chart(title: str, y_label: str, **labels: str) -> Chart:
        known = {key: [update for update in updates if update[key] is not None] for key in labels}
        series = [
            Series(labels[key], [update["episodes"] for update in some], [update[key] for update in some])
            for key, some in known.items()
            if some
        ]
        return Chart(title, "episodes, discovery included", y_label, series)

    mixture = {"alpha": "alpha", "original_success": "success, original prompt", "pool_success": "success, pool"}
    note = (
        "Alpha is the chance that an episode gets the original prompt; it rises with that prompt's success. A ratio "
        "well below 1 means that the original prompt still makes the pool's actions unlikely."
    )
    health = chart("Ratio and entropy", "mean over an update", ratio="PPO ratio", entropy="entropy")
    return Section("Training", [chart("Alpha and success in training", "share", **mixture), health, Paragraph(note)])
