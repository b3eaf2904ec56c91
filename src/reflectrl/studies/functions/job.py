"""Minimise one shifted test function. The seed fixes the shift and the start, the same for every method."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from reflectrl.models.adviser import Adviser, open_adviser
from reflectrl.models.chat import Request, VectorFormat, estimate_tokens
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_vector
from reflectrl.runs.run import Run
from reflectrl.studies.functions.formulas import FUNCTIONS, Function, adam, gradient
from reflectrl.studies.functions.settings import FunctionSettings

BOUND = 6.0  # the range that ProPS gives its model
DECIMALS = 2

History = list[tuple[np.ndarray, float]]


def execute(settings: FunctionSettings, run: Run) -> dict[str, Any]:
    prompts = Prompts("reflectrl.studies.functions", settings.prompts)
    adviser = open_adviser(settings, run) if settings.method == "props" else None
    generator = np.random.default_rng(settings.seed)
    # Shifted, or a model would score by guessing the origin.
    shift = generator.normal(size=settings.dimensions)
    start = generator.uniform(-BOUND, BOUND, settings.dimensions).round(DECIMALS)

    def function(x: np.ndarray) -> Any:
        return FUNCTIONS[settings.task](x - shift)

    history: History = [(start, float(function(start)))]
    if adviser:
        points = _ask(adviser, prompts, history, settings)
    elif settings.method == "random":
        points = (generator.uniform(-BOUND, BOUND, settings.dimensions) for _ in range(settings.iterations))
    else:
        points = _descend(function, start, settings)
    best = history[0][1]
    for step, point in enumerate(points, 1):
        if point is not None:
            point = point.clip(-BOUND, BOUND)
            history.append((point, float(function(point))))
        best = min(best, history[-1][1])
        run.record("step", step=step, value=history[-1][1], best=best)
        run.progress("steps", step, settings.iterations, best=best)
    identity = {"task": settings.task, "method": settings.method, "seed": settings.seed}
    spent = {"model": adviser.name, **adviser.budget.summary()} if adviser else {"model": "none"}
    stop_reason = "iterations" if not adviser or step == settings.iterations else adviser.budget.exhausted()
    return identity | spent | {"best_value": best, "final_value": history[-1][1], "stop_reason": stop_reason}


def _descend(function: Function, point: np.ndarray, settings: FunctionSettings) -> Iterator[np.ndarray | None]:
    moments = np.zeros((2, len(point)))
    for step in range(1, settings.iterations + 1):
        direction = gradient(function, point)
        if settings.method == "adam":
            direction, moments = adam(direction, moments, step)
        point = (point - settings.learning_rate * direction).clip(-BOUND, BOUND)
        yield point


def _ask(
    adviser: Adviser, prompts: Prompts, history: History, settings: FunctionSettings
) -> Iterator[np.ndarray | None]:
    """The model's points, or None for a step without a usable reply. The caller adds each to `history`."""
    for step in range(1, settings.iterations + 1):
        lines = [f"{point.tolist()} -> {value:.4g}" for point, value in history]
        fitting = max(1, adviser.context_tokens // 2 // estimate_tokens(lines[0]))
        values = {"size": settings.dimensions, "bound": BOUND, "decimals": DECIMALS, "steps": settings.iterations}
        prompt = prompts.render("minimise", history=lines[-fitting:], step=step, **values)
        form = VectorFormat(settings.dimensions, -BOUND, BOUND, DECIMALS, tried=[x.tolist() for x, _ in history])
        request = Request([{"role": "user", "content": prompt}], vector=form)
        answer = adviser.ask("search", request, partial(read_vector, form=form))
        yield np.array(answer[0]) if answer else None
        if adviser.budget.exhausted():
            return
