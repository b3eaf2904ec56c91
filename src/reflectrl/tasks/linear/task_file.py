"""The task file of a linear plant: reading one into a task, and writing one for a python-control system."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from reflectrl.base.errors import InputError, command
from reflectrl.base.files import parse_toml, write_outputs
from reflectrl.runs.settings import nearest
from reflectrl.tasks.linear import TRANSFER, is_log
from reflectrl.tasks.linear.transfer import texts_of
from reflectrl.tasks.margins import RANGES, Margins
from reflectrl.tasks.task import Task, TaskFile
from reflectrl.tasks.variables import Variable, Variables
from reflectrl.tasks.wiring import PlantKeys, Wiring, by_full_name, common_keys, read_keys, task_file_text, toml_key

LOAD = "load."  # `set.load.Q` is added to the input or output Q, and nobody measures it
LOAD_SHARE = 0.1  # of the span that a log tested; as large as the load that --margins asks for by default
LOAD_HOLD = 0.4  # the share of an episode for which such a load lasts
MAX_SIGNALS = 40  # of inputs, and of outputs
MODEL_KEYS = ("transfer", "rest", "noise")


class LinearKeys(PlantKeys):
    """The keys of a task file whose env is "transfer" or a log."""

    transfer: dict[str, dict[str, str | float]] = Field(
        default_factory=dict,
        description="`transfer.OUTPUT.INPUT` is a formula in `s`, with times in seconds. Not for a log.",
    )
    rest: dict[str, float] = Field(
        default_factory=dict,
        description="Each input and output at rest, where every episode begins. Default: 0. Not for a log.",
    )
    noise: dict[str, float] = Field(
        default_factory=dict,
        description="The standard deviation of the noise on each observed output. Default: 0, or as in the log.",
    )


class LinearModel:
    """A linear plant's transfer functions and variables, from the keys of its task file and from any `fit` to a log.

    `overrides` are the environment's keyword arguments. They replace entries of `set`, and of the `MODEL_KEYS`.
    """

    def __init__(
        self, file: str, keys: LinearKeys, fit: Mapping[str, Any] | None, overrides: Mapping[str, Any]
    ) -> None:
        table, signals = keys.model_dump(), dict[str, Any]()
        for name, value in by_full_name(overrides):
            key, _, entry = name.partition(".")
            if key == "transfer":
                output, _, source = entry.partition(".")
                table[key].setdefault(output, {})[source] = value
            else:
                (table[key] if key in MODEL_KEYS else signals)[entry if key in MODEL_KEYS else name] = value
        keys = LinearKeys.parse(**table)
        if bool(fit) == bool(keys.transfer) or (fit and keys.rest):
            raise InputError(
                'A log gives `transfer` and `rest` itself. Remove them, or write env = "transfer".'
                if fit
                else 'Give the plant\'s transfer functions, as in transfer.T.Q = "0.6 * exp(-15*s) / (120*s + 1)".'
            )
        written = {output: {x: str(text) for x, text in paths.items()} for output, paths in keys.transfer.items()}
        fitted = fit["outputs"] if fit else {}
        self.variants: list[dict[str, dict[str, str]]] = fit["variants"] if fit else [written]
        self.outputs = list(self.variants[0])
        self.inputs = list(fit["tested"] if fit else dict.fromkeys(x for paths in written.values() for x in paths))
        self._check(keys)
        self.rest = dict.fromkeys([*self.inputs, *self.outputs], 0.0) | (fit["rest"] if fit else keys.rest)
        self.noise = {name: each["noise"] for name, each in fitted.items()} | keys.noise
        self.drifts = {name: (each["load"], each["load_seconds"]) for name, each in fitted.items()}

        units, variables = fit["units"] if fit else {}, dict[str, Variable]()
        for name, start in self.rest.items():
            role = "input" if name in self.inputs else "output"
            variables[name] = Variable.real(name, len(variables), role, units.get(name, ""), "", start)
            load = LOAD + name, len(variables), "parameter", units.get(name, ""), f"a load that is added to {name}", 0.0
            variables[LOAD + name] = Variable.real(*load)
        self.wiring = Wiring(Variables(Path(file), variables, {}), keys, signals)
        self._transfer = {name: each["transfer"] for name, each in fitted.items()} or written

    def describe(self) -> str:
        """Return the model in words, for the language model."""
        lines = ["The plant is linear. Its transfer functions, with times in seconds, are:"]
        lines += [f"- {x} to {y}: {text}" for y, paths in self._transfer.items() for x, text in paths.items()]
        lines.append(f"Episodes begin at rest: {', '.join(f'{name} = {x:g}' for name, x in self.rest.items())}.")
        return "\n".join(lines + [f"Readings of {name} have noise of {x:.3g}." for name, x in self.noise.items() if x])

    def _check(self, keys: LinearKeys) -> None:
        if max(len(self.inputs), len(self.outputs)) > MAX_SIGNALS:
            raise InputError(f"The plant has over {MAX_SIGNALS} inputs or outputs. Split it into smaller ones.")
        if both := [name for name in self.outputs if name in self.inputs]:
            raise InputError(f"'{both[0]}' is both an input and an output. Multiply the two transfer functions out.")
        for key, names in (("rest", [*self.inputs, *self.outputs]), ("noise", self.outputs)):
            if unknown := [name for name in getattr(keys, key) if name not in names]:
                raise InputError(f"`{key}` cannot be given for '{unknown[0]}'. {nearest(unknown[0], names)}")
        if any(size < 0 for size in keys.noise.values()):
            raise InputError("`noise` is a standard deviation. Give a number of 0 or more.")


def linear_facts(written: dict[str, Any], given: dict[str, Any], kept_fit: dict[str, Any] | None) -> dict[str, Any]:
    """Return the keys of an ordinary task, with the linear environment's arguments as its kwargs.

    `written` is the task file's table, and `given` are the keys that flags override. A run gives the fit that it kept.
    """
    env, table = written["env"], written | given
    if "drive" not in written:
        starter = f"`{command('check', Path(env).name)} > plant.toml` writes one to start from."
        raise InputError(f"Give a task file whose `drive` names the plant's inputs. {starter * is_log(env)}".strip())
    keys, fit = read_keys(table, LinearKeys), kept_fit
    if is_log(env) and not fit:
        from reflectrl.tasks.linear.step_tests import fit_log  # SciPy's signal package is slow to import

        fit = fit_log(Path(env), keys, f"{keys.reward} {keys.stop} {written.get('limit', '')}")
    if fit:
        keys = keys.model_copy(update={"set": _usual_loads(keys, fit, written) | dict(by_full_name(keys.set))})
    overrides = written.get("kwargs", {}) | given.get("kwargs", {})
    file = Path(env).name if fit else "the plant"
    model = LinearModel(file, keys, fit, overrides)
    facts = model.wiring.facts(f"{table.get('description', '')}\n\n{model.describe()}")
    arguments = {"linear_file": file, "linear_keys": keys.model_dump(mode="json"), "linear_fit": fit}
    own = {"description": facts["description"], "kwargs": overrides | arguments}
    return {"policy": "program"} | facts | common_keys(table, LinearKeys) | own


def usual_margins(task: Task) -> Margins:
    """Return the default margins. A model from a step test gets about those of the SIMC rule.

    That rule is at the edge of stability with 3 times the gain, or with 1.6 to 2.1 dead times more (Skogestad, 2003). A
    loop that is still damped at the margins asked for here has its edge about there.
    """
    if not (task.fitted_model and task.facts.step_seconds):
        return Margins()
    steps = task.fitted_model["dead_seconds"] / task.facts.step_seconds + 0.5  # a held command is half a step late
    return Margins(gain=2.5, delay=min(math.ceil(1.5 * steps), int(RANGES["delay"][1])))


def _usual_loads(keys: LinearKeys, fit: Mapping[str, Any], written: Mapping[str, Any]) -> dict[str, Any]:
    """Return a load for each driven input. A quiet test shows none, but the controller will meet some."""
    every = keys.step_seconds * math.ceil(LOAD_HOLD * written.get("max_steps", 1000))
    spans = {name: fit["tested"][name] for name, _ in by_full_name(keys.drive)}
    sizes = {name: float(f"{LOAD_SHARE * (high - low):.3g}") for name, (low, high) in spans.items()}
    return {LOAD + name: {"range": [-size, size], "every": every} for name, size in sizes.items()}


def caveats(task: Task) -> list[str]:
    """Return what a reader of any score on this task must know."""
    if not (fit := task.fitted_model):
        return []
    fits = ", ".join(f"{each['fit']:.0%} for {name}" for name, each in fit["outputs"].items())
    return [
        f"Every score here is that of a model fitted to {Path(task.facts.env).name}, not of the plant. Its fit to rows "
        f"that were left out is {fits}."
    ]


def describe_fit(fit: Mapping[str, Any]) -> list[str]:
    """Return the lines that `check` prints about a fitted model."""
    tested = ", ".join(f"{name} from {low:g} to {high:g}" for name, (low, high) in fit["tested"].items())
    lines = [
        f"The model is fitted to {fit['seconds']:,.0f} s of the log, which moves {tested}. Its times are in seconds."
    ]
    for name, each in fit["outputs"].items():
        lines += ["", f"{name}: the fit to rows that were left out is {each['fit']:.1%}"]
        for source in fit["tested"]:
            text, error = each["transfer"].get(source), each["gain_errors"].get(source)
            lines.append(
                f"  from {source}: " + (f"{text}; the gain's standard error is {error:.1%}" if text else "no effect")
            )
        drift = f"{each['load']:.3g} over {each['load_seconds']:.3g} s" if each["load"] else "0"
        lines.append(f"  at rest {fit['rest'][name]:.4g}; noise {each['noise']:.3g}; unexplained drift {drift}")
    return lines


def write_task(system: object, out: str | Path, **keys: Any) -> Path:
    """Write a task file whose plant is a linear system of python-control, and return its path.

    Args:
        system: A transfer function or a state-space system in continuous time, with times in seconds. Its `inputs`
            and `outputs` name the signals.
        out: The file to write, whose suffix is .toml. It must be new, or one from this function that was not edited.
        keys: The task file's other keys, of which `step_seconds`, `drive` and `reward` are required.

    Raises:
        InputError: The system or a key cannot be used. Nothing is written then.

    Examples:
        >>> import control
        >>> motor = control.tf([2], [0.5, 1], inputs="volts", outputs="speed")
        >>> task = reflectrl.write_task(
        ...     motor, "motor.toml", step_seconds=0.05, max_steps=100, drive={"volts": [-12, 12]},
        ...     set={"setpoint": {"range": [-10, 10]}}, reward="-abs(speed - setpoint)",
        ... )
        >>> print(task.read_text().splitlines()[1])
        transfer.speed.volts = "(2.0) / (0.5*s + 1.0)"
    """
    if (path := Path(out).expanduser()).suffix.lower() != ".toml":
        raise InputError("A task file is TOML. Give a name that ends in .toml.")
    entries: list[tuple[str, Any]] = [("env", TRANSFER)]
    for output, paths in texts_of(system).items():
        entries += [(f"transfer.{toml_key(output)}.{toml_key(name)}", text) for name, text in paths.items()]
    entries += [(toml_key(key), value) for key, value in keys.items() if value is not None]
    try:
        text = task_file_text((key, value, "") for key, value in entries)
    except TypeError as error:
        raise InputError(f"{error}. Give the keys as numbers, texts, lists and dicts.") from None
    TaskFile.parse(**linear_facts(parse_toml(text, path), {}, None))
    write_outputs({path: text}, "`out`")
    return path
