"""The job that minimises one of ProPS's five test functions, with a model, a gradient method or random search.

Only a study starts it. Each function has its textbook form, with the minimum 0 at the origin. A run's seed fixes a
shift of that minimum and the starting point, which are the same for every method.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal, Self

import numpy as np
from numpy import cos, exp, pi, sin, sqrt
from pydantic import Field, model_validator

from reflectrl.models.adviser import Adviser, open_adviser
from reflectrl.models.chat import Request, VectorFormat, estimate_tokens
from reflectrl.models.prompts import Prompts
from reflectrl.models.replies import read_vector
from reflectrl.models.settings import ModelSettings
from reflectrl.runs.blocks import Chart, Figures, Section, Series, show
from reflectrl.runs.run import Run
from reflectrl.runs.stored import StoredRun

FunctionName = Literal["ackley", "rastrigin", "levy", "weierstrass", "salomon"]
Optimiser = Literal["props", "gradient-descent", "adam", "random"]
Function = Callable[[np.ndarray], Any]
History = list[tuple[np.ndarray, float]]  # each point that was tried, with its value

BOUND = 6.0  # the range that ProPS gives its model
DECIMALS = 2


class FunctionSettings(ModelSettings):
    """The settings of one run on a test function."""

    task: FunctionName
    method: Optimiser
    dimensions: int = Field(2, ge=1, le=1000, description="The number of the function's variables.")
    iterations: int = Field(100, ge=1, le=10**6, description="The steps that a method takes.")
    seed: int = Field(0, ge=0)
    learning_rate: float = Field(0.1, gt=0, description="The step size of `gradient-descent` and `adam`.")

    @classmethod
    def _calls_model(cls, values: dict[str, Any]) -> bool:
        return values.get("method") == "props"

    @model_validator(mode="after")
    def _props_has_a_model(self) -> Self:
        if self.method == "props" and self.model == "none":
            raise ValueError("props needs a model. Set model")
        return self


def ackley(x: np.ndarray) -> Any:
    return 20 + np.e - 20 * exp(-0.2 * sqrt(np.mean(x**2))) - exp(np.mean(cos(2 * pi * x)))


def rastrigin(x: np.ndarray) -> Any:
    return np.sum(10 + x**2 - 10 * cos(2 * pi * x))


def levy(x: np.ndarray) -> Any:
    w = 1 + x / 4  # the textbook has x - 1, and so its minimum at 1
    inner = np.sum((w[:-1] - 1) ** 2 * (1 + 10 * sin(pi * w[:-1] + 1) ** 2))
    return sin(pi * w[0]) ** 2 + inner + (w[-1] - 1) ** 2 * (1 + sin(2 * pi * w[-1]) ** 2)


def weierstrass(x: np.ndarray) -> Any:
    k = np.arange(21.0)[:, None]
    return np.sum(0.5**k * (cos(2 * pi * 3**k * (x + 0.5)) - cos(pi * 3**k)))


def salomon(x: np.ndarray) -> Any:
    radius = sqrt(np.sum(x**2))
    return 1 - cos(2 * pi * radius) + 0.1 * radius


FUNCTIONS: dict[str, Function] = {one.__name__: one for one in (ackley, rastrigin, levy, weierstrass, salomon)}


def gradient(function: Function, x: np.ndarray) -> np.ndarray:
    """Return the gradient by a complex step, which is exact to rounding.

    Finite differences cannot follow the ripples of the Weierstrass function.
    """
    step = 1e-30
    return np.array([function(x + 1j * step * unit).imag / step for unit in np.eye(len(x))])


def adam(slope: np.ndarray, moments: np.ndarray, step: int) -> tuple[np.ndarray, np.ndarray]:
    """Return Adam's direction at `step`, counted from 1, and its new moments (Kingma and Ba, arXiv 1412.6980)."""
    decay = np.array([[0.9], [0.999]])
    moments = decay * moments + (1 - decay) * np.array([slope, slope**2])
    first, second = moments / (1 - decay**step)
    return first / (sqrt(second) + 1e-8), moments


def execute(settings: FunctionSettings, run: Run) -> dict[str, Any]:
    """Minimise the shifted function, record each step, and return the summary."""
    prompts = Prompts("reflectrl.studies", settings.prompts)
    adviser = open_adviser(settings, run) if settings.method == "props" else None
    generator = np.random.default_rng(settings.seed)
    # Shifted, or a model would score by guessing the origin.
    shift = generator.normal(size=settings.dimensions)
    start = generator.uniform(-BOUND, BOUND, settings.dimensions).round(DECIMALS)

    def function(x: np.ndarray) -> Any:
        return FUNCTIONS[settings.task](x - shift)

    history: History = [(start, float(function(start)))]
    if adviser:
        points = _ask_model(adviser, prompts, history, settings)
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
    """Yield the points of gradient descent or Adam."""
    moments = np.zeros((2, len(point)))
    for step in range(1, settings.iterations + 1):
        direction = gradient(function, point)
        if settings.method == "adam":
            direction, moments = adam(direction, moments, step)
        point = (point - settings.learning_rate * direction).clip(-BOUND, BOUND)
        yield point


def _ask_model(
    adviser: Adviser, prompts: Prompts, history: History, settings: FunctionSettings
) -> Iterator[np.ndarray | None]:
    """Yield the model's points, or None for a step without a usable reply. The caller adds each to `history`."""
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


def sections(run: StoredRun) -> list[Section]:
    """Return the report's content: the value at each step, and the best so far."""
    steps = run.data("step")
    numbers, values, best = ([step[key] for step in steps] for key in ("step", "value", "best"))
    figures = {"Best value": show(min(best, default=None)), "Steps": show(len(steps))}
    series = [Series("value", numbers, values, "points"), Series("best so far", numbers, best, "steps")]
    return [Section("Result", [Figures(figures), Chart("Lower is better", "step", "value", series)])]
