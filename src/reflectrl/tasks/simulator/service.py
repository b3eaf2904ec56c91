"""The server side of a host: a `Simulator` that answers requests, and the main loop of its process."""

from __future__ import annotations

import gc
import importlib
import pickle
import random
import signal
import sys
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Callable

import numpy as np

from reflectrl.base.errors import InputError, describe_exception
from reflectrl.base.processes.wire import Channel
from reflectrl.tasks.simulator import making
from reflectrl.tasks.simulator.stepping import Disturbance, Outcome, Stepper, builder, describe_failure
from reflectrl.tasks.spaces import Layout

# The heartbeat bytes by which the process reports progress during a request.
EPISODE_BEGUN, CLOSING, CLOSED = b".", b"(", b")"


class Simulator:
    """One environment instance. Each public method is a request whose arguments and result are plain data."""

    def __init__(self, make: Callable[..., Any], owned: bool = True, heartbeat: Callable[[bytes], Any] = len) -> None:
        """Make the environment. One that is not `owned` belongs to the caller, and is never closed."""
        self._make, self._owned, self._heartbeat = make, owned, heartbeat
        self._environment = make()

    def describe(self) -> dict[str, Any]:
        """Return the layouts of the two spaces, and the environment's own step limit."""
        return {
            "observation": Layout.of(self._environment.observation_space, "observation").to_json(),
            "action": Layout.of(self._environment.action_space, "action").to_json(),
            "step_limit": making.step_limit(self._environment),
        }

    def sources(self) -> dict[str, tuple[str, bytes]]:
        return making.own_sources()

    def dependencies(self, imported: list[str]) -> tuple[list[str], dict[str, str]]:
        """Return the data files read while making it, and the versions of its package and the `imported` ones."""
        home = type(making.layers(self._environment)[-1]).__module__.partition(".")[0]
        return making.OPENED.read_only(), making.versions([home, *imported])

    def prepare(self, observation: Any, action: Any, info_keys: list[str], ranges: dict[str, Any]) -> None:
        """Take the task's layouts, info keys and ranges. This must come before any request below."""
        self._layouts = Layout.from_json(observation), Layout.from_json(action)
        self._info_keys, self._ranges = info_keys, ranges
        self._stepper = Stepper(self._environment, *self._layouts, info_keys)

    def play(self, runners: list[str], episodes: list[Any], max_steps: int, record: bool) -> list[Outcome]:
        """Play episodes in order, stopping after the first that fails.

        Each is (index in `runners`, parameters, seed, the JSON of a disturbance or None).
        """
        outcomes: list[Outcome] = []
        for runner, params, seed, disturbed in episodes:
            self._heartbeat(EPISODE_BEGUN)
            disturbance = Disturbance.from_json(disturbed) if disturbed else None
            outcomes.append(self._play(runners[runner], params, seed, max_steps, record, disturbance))
            if outcomes[-1].failure:
                break
        return outcomes

    def reset(self, seed: int) -> np.ndarray:
        self._remake_for(seed)
        return self._stepper.reset(seed)

    def step(self, action: np.ndarray) -> Any:
        return self._stepper.step(action)[:4]

    def render(self) -> tuple[np.ndarray | None, float | None]:
        """Return a frame, if the environment gives one, and its frames per second."""
        frame, metadata = self._environment.render(), getattr(self._environment, "metadata", {})
        return None if frame is None else np.asarray(frame, np.uint8), metadata.get("render_fps")

    def ask(self, question: str, arguments: dict[str, Any]) -> Any:
        """Return `module:function(environment, observation layout, action layout, **arguments)`."""
        module, _, function = question.partition(":")
        return getattr(importlib.import_module(module), function)(self._environment, *self._layouts, **arguments)

    def stateful_wrapper(self, actions: np.ndarray, seed: int) -> str | None:
        """Return the name of the innermost wrapper that differs between two plays of these actions.

        Return None if none differs, or if the environment inside the wrappers already does.
        """
        layers = making.layers(self._environment)
        first, second = (self._layer_outputs(layers, actions, seed) for _ in range(2))
        unsteady = [layer for layer, one, other in zip(layers, first, second) if one != other]
        return type(unsteady[-1]).__name__ if unsteady and unsteady[-1] is not layers[-1] else None

    def close(self) -> None:
        environment, self._environment = self._environment, None
        if self._owned:
            with suppress(Exception):  # its episodes remain valid, whatever happens now
                environment.close()

    def _play(
        self, runner: str, params: np.ndarray, seed: int, max_steps: int, record: bool, disturbance: Disturbance | None
    ) -> Outcome:
        try:
            policy = builder(runner)(params)
        except Exception as error:
            return Outcome(failure=str(error), culprit="policy")
        try:
            self._remake_for(seed)
        except InputError as error:
            return Outcome(failure=f"{str(error).rpartition('. ')[0]} (seed {seed})")
        return self._stepper.play(policy, seed, max_steps, record, disturbance)

    def _remake_for(self, seed: int) -> None:
        """If the task has ranges, make the environment anew with arguments drawn from this episode's seed.

        Python's generator is used because its draws are the same in every version.
        """
        if self._ranges:
            self.close()
            drawn = {key: random.Random(f"{key} {seed}").uniform(*span) for key, span in self._ranges.items()}
            self._environment = self._make(**drawn)
            self._stepper = Stepper(self._environment, *self._layouts, self._info_keys)

    def _layer_outputs(self, layers: list[Any], actions: np.ndarray, seed: int) -> list[list[bytes]]:
        """Play one episode, and return the observations and rewards that each wrapper passed on."""
        outputs: list[list[bytes]] = [[] for _ in layers]
        replaced = [vars(layer).get("step") for layer in layers]
        for layer, log in zip(layers, outputs):
            layer.step = _logged(layer.step, log)
        try:
            self._stepper.reset(seed)
            for action in actions:
                if any(self._stepper.step(action)[2:4]):
                    break
        finally:
            for layer, own_step in zip(layers, replaced):
                del layer.step
                if own_step:
                    layer.step = own_step
        return outputs


def _logged(step: Callable[[Any], Any], log: list[bytes]) -> Callable[[Any], Any]:
    def logged_step(action: Any) -> Any:
        outcome = step(action)
        log.append(pickle.dumps(outcome[:2]))
        return outcome

    return logged_step


def answer(request: Callable[[], Any]) -> dict[str, Any]:
    """Run a request and return the reply: its result, a refusal of the user's input, or the simulator's fault."""
    try:
        return {"result": request()}
    except InputError as error:
        return {"refusal": str(error), "unmade": isinstance(error, making.EnvironmentCreationError)}
    except (Exception, SystemExit) as error:  # the user's code may raise anything
        return {"fault": describe_failure(error)}


def serve(channel: Channel) -> None:
    """Make the environment that the first message describes, answer requests, and close it however they end.

    Beside those of `Simulator` there is the request `remake`, which replaces the environment by one with other kwargs.
    """
    try:
        payload = channel.receive()
    except EOFError:
        return
    opened: list[Simulator] = []
    make: Callable[..., Any]

    def begin() -> None:
        nonlocal make
        make = _load_factory(payload)
        remake(payload["kwargs"])

    def remake(kwargs: bytes) -> None:
        if opened:
            opened.pop().close()
        opened.append(Simulator(partial(make, kwargs), heartbeat=channel.beat))

    with suppress(KeyboardInterrupt):
        with suppress(EOFError, BrokenPipeError):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            channel.send(answer(begin))
            while opened:
                method, arguments = channel.receive()
                request = remake if method == "remake" else getattr(opened[0], method)
                channel.send(answer(partial(request, **arguments)))
        signal.signal(signal.SIGINT, lambda *unused: None)  # when the parent dies, the interrupt follows the hang-up
    signal.signal(signal.SIGINT, lambda *unused: None)
    channel.beat(CLOSING)
    for simulator in opened:
        simulator.close()
    channel.beat(CLOSED)


def _load_factory(payload: dict[str, Any]) -> Callable[..., Any]:
    """Import the user's code, and return a function that makes the environment from pickled kwargs, and any more.

    See `hosts.Payload` for the keys.
    """
    sys.argv[:] = [""]
    if payload.get("is_first"):
        making.OPENED.watch()
    sys.meta_path.insert(0, making.Snapshot(payload["sources"]))
    warnings.filterwarnings("ignore", ".*not in the possible render_modes")  # we find that out, and say so
    source, specs = _unpickle(payload["objects"])
    if specs:
        warnings.filterwarnings("ignore", ".*Overriding environment")  # imports register the same ids again
        importlib.import_module("gymnasium").registry.update(specs)
    gc.freeze()  # as in `boot`, now that Gymnasium is imported too
    if payload["file"]:
        source = making.run_file(Path(payload["file"]), source, payload["sources"])
    elif isinstance(source, str) and ":" in source:
        making.put_first(Path.cwd())
    name, max_steps, is_foreign = payload["name"], payload["max_steps"], bool(payload["python"])
    # Unpickled each time, so that no instance sees what another did to its arguments.
    return lambda kwargs, /, **more: making.make(source, {**_unpickle([kwargs]), **more}, max_steps, name, is_foreign)


def _unpickle(pickles: list[bytes]) -> Any:
    """Return the first of these alternative pickles that loads."""
    for pickled in pickles:
        try:
            return pickle.loads(pickled)
        except Exception as error:  # a user's object may raise anything
            reason = describe_exception(error)
    raise InputError(f"The task could not be copied into its process: {reason}. Give a file.py:factory.")
