"""Simulators that behave awkwardly, as real ones do. The tests load this file as a user's."""

import ctypes
import multiprocessing
import os
import signal
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Cart(gym.Env):
    observation_space = spaces.Box(-99, 99, (1,), np.float64)
    action_space = spaces.Box(-1, 1, (1,), np.float64)

    def __init__(self, gain=0.3):
        self.gain = gain

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-2, 2), 0
        return self.observe(), {}

    def step(self, action):
        self.x, self.time = self.x + self.gain * self.push(action), self.time + 1
        return self.observe(), self.pay(-abs(self.x)), False, self.time >= 10, {"gain": self.gain, "mode": "run"}

    def observe(self):
        return np.array([self.x])

    def push(self, action):
        return float(action[0])

    def pay(self, reward):
        return reward


class Intrusive(Cart):
    """Moves to its own folder, prints from C, and can be made once in a process. It raises far from home."""

    def __init__(self):
        super().__init__()
        os.chdir(Path(__file__).parent)
        ctypes.CDLL(None).puts(b"solver ready")
        if os.environ.get("ENGINE") == str(os.getpid()):
            os.abort()
        os.environ["ENGINE"] = str(os.getpid())

    def pay(self, reward):
        if reward < -4:
            raise ArithmeticError("diverged")
        return reward


def echo(pipe):
    while True:
        pipe.send(pipe.recv())


class Spawning(Cart):
    def __init__(self):
        super().__init__()
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        context.Process(target=echo, args=(theirs,), daemon=True).start()
        theirs.close()

    def push(self, action):
        self.pipe.send(float(action[0]))
        return self.pipe.recv()


class Seat(Cart):
    """Only one may exist. While a file named `hold` does, it stays in its step; closing then takes a while."""

    def __init__(self, gain=0.3):
        super().__init__(gain)
        Path("seat").touch(exist_ok=False)

    def pay(self, reward):
        while Path("hold").exists():
            Path("held").touch()
            time.sleep(0.01)
        return reward

    def close(self):
        time.sleep(0.3 * Path("hold").exists())
        Path("seat").unlink()


class Licensed(Cart):
    """A file named `down` says how many steps fail; `after` says how many work before that."""

    def __init__(self):
        super().__init__()
        if Path("refuse").exists():
            raise ConnectionError("no licence")

    def pay(self, reward):
        if Path("down").exists() and not countdown("after") and countdown("down"):
            if Path("kill").exists():
                os.kill(os.getpid(), signal.SIGKILL)
            raise ConnectionError("the licence server is down")
        return reward


def countdown(name):
    left = int(Path(name).read_text()) if Path(name).exists() else 0
    Path(name).write_text(str(max(left - 1, 0)))
    return left > 0


class Poisoned(Cart):
    """Raises on seed 1, and from then on its whole process pays wrongly."""

    is_poisoned = False

    def pay(self, reward):
        if self.np_random_seed == 1:
            Poisoned.is_poisoned = True
            raise ArithmeticError("diverged")
        return reward - Poisoned.is_poisoned


class Lagging(Cart):
    """A push takes effect two steps later."""

    def reset(self, **options):
        self.line = [0.0, 0.0]
        return super().reset(**options)

    def push(self, action):
        self.line.append(float(action[0]))
        return self.line.pop(0)

    def step(self, action):
        return *super().step(action)[:3], False, {}


class Stuck(Cart):
    def pay(self, reward):
        time.sleep(600)


class Scaling(Cart):
    def push(self, action):
        action *= 50
        return float(action[0]) / 50


class Orders(Cart):
    action_space = spaces.Box(0, np.inf, (1,), np.int64)

    def push(self, action):
        assert self.action_space.contains(action)
        return min(action[0], 1)


class Extreme(Cart):
    def pay(self, reward):
        return [reward, -1e308, 10**400, np.inf][self.np_random_seed % 4]


class Turned(Cart):
    observation_space = spaces.Box(-99, 99, (2, 3))

    def observe(self):
        return np.zeros((3, 2) if self.time else (2, 3))


class Swapped(Cart):
    observation_space = spaces.Dict(a=spaces.Box(-9, 9, (2,)), b=spaces.Box(-9, 9, (1,)))

    def observe(self):
        return {"a": np.zeros(1), "b": np.zeros(2)}


class Worn(Cart):
    """Wears out, too slowly for a few steps to show."""

    steps = 0

    def pay(self, reward):
        self.steps += 1
        return reward - (self.steps > 100)


class Unique(Cart):
    def __init__(self):
        super().__init__()
        self.offset = np.random.default_rng().random()

    def pay(self, reward):
        return reward + self.offset


class RunningMean(gym.ObservationWrapper):
    mean = 0.0

    def observation(self, observation):
        self.mean += 0.1 * (observation - self.mean)
        return observation - self.mean


def centred():
    return gym.wrappers.TimeLimit(RunningMean(gym.wrappers.RecordEpisodeStatistics(Cart())), 10)


def normalised_observations():
    return gym.wrappers.NormalizeObservation(Cart())


def normalised_rewards():
    return gym.wrappers.NormalizeReward(Cart())


def shifting_lake():
    """Its hole is two steps from the start, and elsewhere in every other instance."""
    is_odd = countdown("lakes")
    return gym.make("FrozenLake-v1", desc=["SFF", "FHF", "FFG"] if is_odd else ["SFF", "FFF", "HFG"], is_slippery=False)
