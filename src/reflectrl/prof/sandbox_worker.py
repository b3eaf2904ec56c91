"""The sandbox's child process, which scores reward programs on the logs and on noisy copies of the expert.

It receives the transitions once. Each program then runs as machine code if it compiles, or else in Python.

A copy should be a worse episode than its original. Independent noise on each step makes it only a rougher one, so any
penalty on motion tells the two apart. And noise with a mean of zero lowers every concave reward, but leaves a linear
one, such as speed, to chance. A shifted copy therefore has one offset for all of its steps, whose mean points from
the expert towards the logs.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import numpy as np

from reflectrl.base.processes import system
from reflectrl.base.processes.wire import Channel
from reflectrl.compiler.llvm import BatchCode
from reflectrl.compiler.lowering.program import NotCompilable
from reflectrl.compiler.lowering.reward import lower_reward
from reflectrl.prof.reward_code import Rejection, check_program, entries_read, tunable_constants
from reflectrl.programs.constants import replace_nodes
from reflectrl.programs.runtime.guards import METER, OverLimit
from reflectrl.programs.runtime.instrument import compile_guarded, describe_failure, guarded_namespace
from reflectrl.programs.state import remembers_globally
from reflectrl.programs.subset import OutsideSubset

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]  # obs, action and next_obs, each (entries, transitions)
CROSS_CHECKS = 100  # the number of transitions on which Python must agree with the machine code
MAX_WORDS = 32_768  # the most numbers that the machine code may keep on the stack


class Reward:
    """A reward program, ready to run. Every method raises `Rejection` if the program cannot be used."""

    def __init__(self, source: str) -> None:
        self._source, self._tree = source, check_program(source)
        self._code = compile_guarded(source)
        self.entries_read = entries_read(self._tree)
        self.is_compiled = True  # until the compiler refuses it, or its machine code fails or differs from Python
        # With its constants as parameters, a program is compiled once for all the trials that tune it.
        constants = tunable_constants(source)
        self._template = replace_nodes(source, [(node, f"__values__[{i}]") for i, node in enumerate(constants)])
        self._constants: list[Any] = [node.value for node in constants]

    def __call__(self, batch: Batch) -> np.ndarray:
        """Return the reward of each transition."""
        if self.is_compiled:
            code = _compile(self._template, tuple(map(len, batch)), len(self._constants))
            rewards = code(self._constants, [entry for part in batch for entry in part]) if code else None
            if rewards is not None:
                return rewards
            self.is_compiled = False
        return self._run_in_python(batch)

    def verify(self, batch: Batch, rewards: np.ndarray) -> bool:
        """Return whether plain Python gives these rewards too, on some of the transitions.

        The user will run reward.py in Python, so after a mismatch only Python is used. A program whose result depends
        on its earlier calls is rejected.
        """
        rows = [rewards.argmin(), rewards.argmax(), *np.linspace(0, len(rewards) - 1, CROSS_CHECKS, dtype=int)]
        obs, action, next_obs = (part[:, rows] for part in batch)
        plain = self._run_in_python((obs, action, next_obs))
        if remembers_globally(self._tree):
            afresh = [
                self._run_in_python((obs[:, [row]], action[:, [row]], next_obs[:, [row]])) for row in range(len(rows))
            ]
            if not np.array_equal(plain, np.concatenate(afresh), equal_nan=True):
                raise Rejection("the reward remembers earlier calls; make it depend on its three inputs alone")
        agrees = np.allclose(plain, rewards[rows], rtol=1e-3, atol=1e-4 * rewards.std())
        self.is_compiled &= agrees
        return agrees

    def _run_in_python(self, batch: Batch) -> np.ndarray:
        """Call the program on one transition at a time, within the limits of the guarded runtime."""
        inputs = [np.array(part.T, float, order="C") for part in batch]
        for part in inputs:
            part.flags.writeable = False
        names = guarded_namespace()
        try:
            with np.errstate(all="ignore"):
                METER.run(exec, self._code, names)
                return np.array([_one_number(names["reward"], transition) for transition in zip(*inputs, strict=True)])
        except Rejection:
            raise
        except (Exception, OverLimit) as error:
            raise Rejection(describe_failure(error, self._source)) from None


@lru_cache(maxsize=16)
def _compile(template: str, sizes: tuple[int, ...], constant_count: int) -> BatchCode | None:
    """Return the machine code of a reward, or None if only Python can run it."""
    try:
        program = lower_reward(template, sizes, constant_count)
    except NotCompilable:
        return None
    except OutsideSubset as error:
        raise Rejection(str(error)) from None
    fits = sum(each.size or 1 for each in program.variables) <= MAX_WORDS
    return BatchCode(program, sum(sizes)) if fits else None


def _one_number(reward: Callable[..., Any], transition: tuple[np.ndarray, ...]) -> float:
    result = METER.run(reward, *transition)
    if not isinstance(result, float | int | np.floating | np.integer | np.bool_):
        if not isinstance(result, np.ndarray):
            raise Rejection(f"reward returns {result!r:.60}; return a number on every path")
        if result.shape:
            raise Rejection(f"reward returns an array of shape {result.shape}; return one number")
    return float(result)


class NoisyCopies:
    """Yields the same noisy copies of one episode on every pass.

    `logs` has three rows, with the mean, the lowest and the highest value of each observation and action entry. With
    it, the copies are shifted and kept within that range. Without it, each step has its own noise, of which the first
    `cache_bytes` are kept and the rest is drawn again. An entry whose scale is zero stays clean.
    """

    def __init__(
        self,
        episode: Batch,
        scales: tuple[np.ndarray, np.ndarray],
        count: int,
        seed: list[int],
        cache_bytes: int,
        logs: np.ndarray | None = None,
    ) -> None:
        self._episode = tuple(part.astype(float)[:, :, None] for part in episode)  # entries, steps, copies
        self._scales = np.concatenate(scales).astype(np.float32)[:, None, None]
        self._count = count
        self._seed = seed
        self._room = cache_bytes
        self._logs = None if logs is None else logs[:, :, None, None]
        self._cache: dict[int, np.ndarray] = {}

    def batches(self, size: int, read: Sequence[set[int] | None] = (None,) * 3) -> Iterator[tuple[int, Batch]]:
        """Yield the number of copies in each batch of about `size` transitions, and the batch itself.

        A batch is ordered by step, then by copy. Only the entries in `read` get noise. Each batch overwrites the one
        before.
        """
        entries, steps, _ = self._episode[0].shape
        per_batch = max(1, size // steps)
        parts: list[np.ndarray] = []
        for first in range(0, self._count, per_batch):
            copies = min(per_batch, self._count - first)
            if not parts or copies != per_batch:
                parts = [np.repeat(part, copies, axis=2) for part in self._episode]
            noise = self._noise(first, copies)
            # One step's next_obs is the next step's obs, so they share their noise.
            places = np.s_[:entries, :-1], np.s_[entries:, :-1], np.s_[:entries, 1:]
            for noisy, clean, place, wanted in zip(parts, self._episode, places, read, strict=True):
                for rows in [slice(None)] if wanted is None else [slice(row, row + 1) for row in wanted]:
                    np.add(clean[rows], noise[place][rows], out=noisy[rows])
                    if self._logs is not None:
                        low, high = self._logs[1:, place[0]]
                        np.clip(noisy[rows], low[rows], high[rows], out=noisy[rows])
            obs, action, next_obs = (part.reshape(len(part), -1) for part in parts)
            yield copies, (obs, action, next_obs)

    def _noise(self, first: int, copies: int) -> np.ndarray:
        """Return what is added to each entry, at each step and after the last, in each copy of a batch."""
        if first in self._cache:
            return self._cache[first]
        entries, steps, _ = self._episode[0].shape
        generator, shape = np.random.default_rng([*self._seed, first]), (len(self._scales), steps + 1, copies)
        if self._logs is not None:
            own_mean = np.concatenate([part.mean(axis=1, keepdims=True) for part in self._episode[:2]])
            towards_logs = np.where(self._scales > 0, self._logs[0] - own_mean, 0)
            offsets = towards_logs + self._scales * generator.standard_normal((len(self._scales), 1, copies))
            return np.broadcast_to(offsets, shape)
        noise = generator.standard_normal(shape, np.float32)
        noise *= self._scales
        # The last action and the final observation stay clean, so that reaching a goal survives.
        noise[:entries, -1] = 0
        noise[entries:, -2:] = 0
        if noise.nbytes <= self._room:
            self._room -= noise.nbytes
            self._cache[first] = noise
        return noise


BATCH_NUMBERS = 400_000  # small enough for the processor's cache, large enough to hide Python's overhead
NOISE_CACHE_BYTES = 600_000_000
PROGRAM_BYTES = 1_000_000_000


class Sample:
    """Episodes of the data, expert episodes, and noisy copies of those."""

    def __init__(self, facts: dict[str, Any], arrays: dict[str, np.ndarray]) -> None:
        self._data: Batch = arrays["data_obs"], arrays["data_action"], arrays["data_next_obs"]
        self._experts: Batch = arrays["expert_obs"], arrays["expert_action"], arrays["expert_next_obs"]
        self._data_starts, self._expert_starts = arrays["data_starts"], arrays["expert_starts"]
        self._batch_size = max(2, BATCH_NUMBERS // sum(map(len, self._data)))
        episodes = zip(*(np.split(part, self._expert_starts[1:], axis=1) for part in self._experts), strict=True)
        self._counts = arrays["copy_counts"]
        scales = arrays["obs_scales"], arrays["action_scales"]
        room = NOISE_CACHE_BYTES * facts["cache_share"] // len(self._counts)
        self._copies = [
            NoisyCopies(episode, scales, count, [facts["seed"], index], room, arrays.get("logs"))
            for index, (episode, count) in enumerate(zip(episodes, self._counts, strict=True))
        ]

    def rewards(self, reward: Reward) -> np.ndarray:
        """Return the reward of each transition of the data, checked against plain Python."""
        evaluate = partial(self._evaluate, reward, self._data, "a transition of the data")
        rewards = evaluate()
        return rewards if reward.verify(self._data, rewards) else evaluate()

    def returns(self, reward: Reward, must_vary: bool) -> dict[str, np.ndarray]:
        """Return the fields of `Returns`. With `must_vary`, reject a reward that is the same everywhere."""
        rewards = self.rewards(reward)
        if must_vary and np.ptp(rewards) <= 1e-12 * np.abs(rewards).max():
            raise Rejection("the reward is the same for every transition of the data; make it depend on the inputs")
        experts = np.add.reduceat(self._evaluate(reward, self._experts, "an expert transition"), self._expert_starts)
        copies = [
            _finite_rewards(reward, batch, "a noisy copy of the expert").reshape(-1, count).sum(axis=0)
            for noisy in self._copies
            for count, batch in noisy.batches(self._batch_size, reward.entries_read)
        ]
        return {
            "experts": experts,
            "data": np.add.reduceat(rewards, self._data_starts),
            "copies": np.concatenate(copies),
            "originals": np.repeat(experts, self._counts),
            "extremes": np.array([rewards.min(), rewards.max()]),
        }

    def _evaluate(self, reward: Reward, transitions: Batch, what: str) -> np.ndarray:
        rewards = np.empty(transitions[0].shape[1])
        for start in range(0, len(rewards), self._batch_size):
            rows = slice(start, start + self._batch_size)
            obs, action, next_obs = (part[:, rows].astype(float, copy=False) for part in transitions)
            rewards[rows] = _finite_rewards(reward, (obs, action, next_obs), what)
        return rewards


def _finite_rewards(reward: Reward, batch: Batch, what: str) -> np.ndarray:
    """Return a batch's rewards, or raise a `Rejection` that shows a transition whose reward is not finite."""
    rewards = reward(batch)
    if not (usable := np.abs(rewards) < 1e30).all():
        row = usable.argmin()
        obs, action = (np.round(part[:20, row], 4).tolist() for part in batch[:2])
        raise Rejection(
            f"the reward is {str(rewards[row]).replace('nan', 'NaN')} for {what} (obs={obs}, action={action}); "
            "guard divisions, roots, logarithms and powers"
        )
    return rewards


def _answer(request: dict[str, Any], sample: Sample) -> dict[str, Any]:
    try:
        reward = Reward(request["source"])
        if request["want"] == "rewards":
            return {"rewards": sample.rewards(reward)}
        return sample.returns(reward, must_vary=request["want"] == "verdict")
    except Rejection as rejection:
        return {"rejection": str(rejection)[:1000]}
    except MemoryError:
        return {"rejection": "the program ran out of memory; keep arrays and numbers small"}


def serve(channel: Channel) -> None:
    """Receive the samples, set the limits, and answer requests until the parent closes the channel."""
    warnings.simplefilter("ignore")
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):
        limits = channel.receive()
        samples, size = {}, 0
        for name in limits["samples"]:
            facts, arrays = channel.receive()
            for array in arrays.values():
                array.flags.writeable = False  # no program may change what the next is scored on
            samples[name] = Sample(facts, arrays)
            size += sum(array.nbytes for array in arrays.values())
        system.limit_resources(2 * size + NOISE_CACHE_BYTES + PROGRAM_BYTES)
        channel.send(None)
        while True:
            request = channel.receive()
            with system.processor_time_limit(limits["seconds"]):  # a busy machine does not use that up
                answer = _answer(request, samples[request["sample"]])
            channel.send(answer)
