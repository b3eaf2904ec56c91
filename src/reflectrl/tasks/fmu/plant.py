"""An FMU as a Gymnasium environment."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from reflectrl.runs.run import derive_seed
from reflectrl.tasks.fmu.archive import read_model, unpacked
from reflectrl.tasks.fmu.description import Model, stop_time
from reflectrl.tasks.fmu.simulation import Crash, IsolatedSimulation, Simulation, SolverFailure
from reflectrl.tasks.fmu.task_file import FmuKeys
from reflectrl.tasks.loading import DEFAULT_MAX_STEPS
from reflectrl.tasks.wiring import CLOCKS, Wiring

MAX_CHOICES = 16  # a whole-numbered input with more values is a quantity, and is rounded
TRIAL_STEPS = 10  # the length of the two episodes that show whether an FMU's instances share state
MAX_TRIAL_VARIABLES = 1000

_needs_process: dict[Model, bool] = {}  # for each FMU tried so far: whether every episode needs its own process


def make(render_mode: str | None = None, **arguments: Any) -> "FmuPlant":
    """Return an `FmuPlant`.

    Gymnasium calls this, because given the class it would warn before we refuse a render mode.
    """
    if render_mode:
        raise TypeError("an FMU takes no render_mode")
    return FmuPlant(**arguments)


class FmuPlant(gym.Env[np.ndarray, Any]):
    """An FMU as an environment. A step holds the inputs for `step_seconds`, and returns the values at its end.

    `fmu_keys` are the task file's `FmuKeys`, and `fmu_steps` gives the FMU its stop time. See `Wiring` for the rest.
    """

    def __init__(
        self,
        fmu_file: str,
        fmu_keys: dict[str, Any],
        fmu_steps: int = DEFAULT_MAX_STEPS,
        fmu_stored_signals: dict[str, Any] | None = None,
        **overrides: Any,
    ) -> None:
        self._max_steps = fmu_steps
        self._model, self._keys = read_model(fmu_file), FmuKeys.parse(**fmu_keys)
        self._wiring = wiring = Wiring(self._model, self._keys, overrides, fmu_stored_signals)
        variables = self._model.variables
        self._fed = [name for name in wiring.signals if name in variables]
        self._varied = [name for name in self._fed if wiring.signals[name].varies]
        # A state that was given a start value moves on from it. All else that we write stays as written.
        self._held = [name for name in wiring.signals if name not in variables or variables[name].can_vary]
        known = {*self._held, *wiring.driven}
        unknown = [variables[name] for name in wiring.needed if name in variables and name not in known]
        sources = {x.name: wiring.written.get(x.address, "") for x in unknown if x.can_vary}
        self._aliases = {name: source for name, source in sources.items() if source in known}
        self._read = [x.name for x in unknown if x.name not in self._aliases]
        self._clocks = [name for name in CLOCKS if name not in variables and name not in wiring.signals]
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (len(wiring.observed),), np.float64)
        self.action_space = self._action_space()
        if any(variables[name].has_gaps for name in wiring.driven):
            # No Gymnasium space has gaps. `Layout` reads this, so that limits, traces and exports see the items.
            vars(self.action_space)["allowed_values"] = tuple(map(self._allowed_values, wiring.driven))
        if self._model.is_once_per_process:
            _needs_process[self._model] = True
        self._simulation, self._has_played = self._open_simulation(), False

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        model = self._model
        if model not in _needs_process:
            _needs_process[model] = self._instances_share_state()
            self._simulation.close()
            self._simulation = self._open_simulation()
        elif isinstance(self._simulation, Simulation) and self._simulation.is_corrupted:
            _needs_process[model] = True
            unpacked.cache_clear()  # a new copy of the binary has static variables of its own
            self._simulation = self._open_simulation()
        elif self._has_played:
            self._simulation.close()
        self._has_played = True
        super().reset(seed=seed)
        return self._begin(int(self.np_random.integers(2**62)))

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        wiring, keys, before = self._wiring, self._keys, self._values
        entries = np.hstack(action) if isinstance(action, tuple) else np.ravel(action)
        driven = {
            name: self._model.variables[name].rounded(entry)
            for name, entry in zip(wiring.driven, entries.tolist(), strict=True)
        }
        time = keys.start_seconds + self._steps * keys.step_seconds
        self._simulation.write(driven | {name: before[name] for name in self._varied})
        goes_on = self._simulation.advance(time, keys.step_seconds, keys.substeps)
        self._steps += 1
        observation, info = self._observe(driven)
        values = {spelt: (before if past else info)[name] for spelt, (name, past) in wiring.meanings.items()}
        has_stopped = bool(wiring.stop and wiring.stop.value(values))
        # An FMU that stops by itself has failed. As a normal ending, it would reward breaking the plant wherever
        # rewards are costs.
        if not (goes_on or has_stopped):
            raise SolverFailure(
                f"the FMU ended the simulation after {time:g} s; if that is meant, say when with `stop`"
            )
        return observation, float(wiring.reward.value(values)), has_stopped, False, info

    def close(self) -> None:
        self._simulation.close()

    def _open_simulation(self) -> Simulation | IsolatedSimulation:
        """Return a simulation, in a child process unless the FMU is known to keep no static state."""
        if _needs_process.get(self._model, True):
            return IsolatedSimulation(self._model)
        return Simulation(self._model, unpacked(self._model))

    def _instances_share_state(self) -> bool:
        """Return whether one short episode, played twice in one process, differs.

        Many FMUs keep static state without declaring it.
        """
        try:
            return self._trial() != self._trial()
        except Crash:
            return True

    def _trial(self) -> str:
        """Play a few seeded random steps, and return everything observed as text."""
        exposed = [x.name for x in self._model.variables.values() if x.causality == "local" and x.type != "String"]
        actions = self._action_space()
        trace: list[dict[str, Any]] = []
        actions.seed(0)
        try:
            trace.append(self._begin(0)[1])
            for _ in range(min(TRIAL_STEPS, self._max_steps)):
                _, _, has_stopped, _, info = self.step(actions.sample())
                trace.append(info)
                if has_stopped:
                    break
            trace.append(self._simulation.read(exposed[:MAX_TRIAL_VARIABLES]))
        except Crash:
            raise
        except Exception as failure:  # the solver or a formula failed, which must happen at the same step both times
            trace.append({"failure": type(failure)})
        return repr(trace)  # as text, NaN equals NaN

    def _begin(self, episode: int) -> tuple[np.ndarray, dict[str, Any]]:
        """Draw the episode's signals, start the FMU, and return the first observation and info."""
        wiring, keys, variables = self._wiring, self._keys, self._model.variables
        # Each signal has its own generator, so a scenario that changes one leaves the draws of the others alone.
        self._signals: dict[str, Callable[[float], float]] = {
            name: signal.draw(
                np.random.default_rng([episode, derive_seed(name)]), name in variables and variables[name].is_whole
            )
            for name, signal in wiring.signals.items()
        }
        self._steps = 0
        action = {
            name: variables[name].rounded(np.clip(float(variables[name].start or 0), *span))
            for name, span in wiring.driven.items()
        }
        starts = {name: self._signal(name, 0.0) for name in self._fed}
        stop = stop_time(keys.start_seconds, keys.step_seconds, keys.substeps, self._max_steps)
        self._simulation.start(keys.start_seconds, stop, keys.tolerance, wiring.texts | starts | action)
        return self._observe(action)

    def _signal(self, name: str, time: float) -> float:
        value, variable = self._signals[name](time), self._model.variables.get(name)
        return variable.rounded(value) if variable else value

    def _observe(self, driven: dict[str, float]) -> tuple[np.ndarray, dict[str, Any]]:
        time = self._steps * self._keys.step_seconds
        clocks = {"t": float(self._steps), "time": time}
        self._values = self._simulation.read(self._read) | driven | {name: clocks[name] for name in self._clocks}
        self._values |= {name: self._signal(name, time) for name in self._held}
        self._values |= {name: self._values[source] for name, source in self._aliases.items()}
        info = Readings(self._values, self._simulation, self._model.variables)
        return np.array([self._values[name] for name in self._wiring.observed]), info

    def _allowed_values(self, name: str) -> tuple[int, ...]:
        variable, (low, high) = self._model.variables[name], self._wiring.driven[name]
        return tuple(item for item in variable.items if low <= item <= high) if variable.has_gaps else ()

    def _action_space(self) -> gym.Space[Any]:
        spans = self._wiring.driven
        choices = {
            name: gym.spaces.Discrete(int(high - low) + 1, start=int(low))
            for name, (low, high) in spans.items()
            if self._model.variables[name].is_whole and high - low < MAX_CHOICES
        }
        if not choices:
            lows, highs = np.array(list(spans.values())).T
            return gym.spaces.Box(lows, highs, dtype=np.float64)
        parts = [choices.get(name, gym.spaces.Box(*span, (1,), np.float64)) for name, span in spans.items()]
        return parts[0] if len(parts) == 1 else gym.spaces.Tuple(parts)


class Readings(dict[str, Any]):
    """A step's `info`. It offers every variable of the FMU, and reads one only when asked, before the next step."""

    def __init__(
        self, known: dict[str, float], simulation: Simulation | IsolatedSimulation, variables: dict[str, Any]
    ) -> None:
        super().__init__(known)
        self._simulation, self._variables = simulation, variables

    def __contains__(self, name: Any) -> bool:
        return super().__contains__(name) or (name in self._variables and self._variables[name].type != "String")

    def __missing__(self, name: str) -> float:
        if name not in self:
            raise KeyError(name)
        return self._simulation.read([name])[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401
