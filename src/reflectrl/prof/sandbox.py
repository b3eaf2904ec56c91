"""The parent's side of the sandbox in which reward code runs.

A program that kills the child process is rejected, and the next program gets a new child.
"""

import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflectrl.base.errors import RunError
from reflectrl.base.processes.child import Child, ChildEnded
from reflectrl.prof.data.dataset import Transitions
from reflectrl.prof.reward_code import Rejection

INHERITED_VARIABLES = ("SYSTEMROOT", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")  # what Python needs to start
# Without these, glibc returns each batch's arrays to the system and faults them in again.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**26)}


@dataclass(frozen=True)
class Sample:
    """The episodes on which a program is scored, and how to make noisy copies of the expert's."""

    data: Transitions
    experts: Transitions
    copies: int
    noise_scales: tuple[np.ndarray, np.ndarray]  # standard deviations, for observations and for actions
    seed: int
    logs: np.ndarray | None = None  # for shifted copies: the mean and the range of each entry

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that are sent to the child, with one row for each entry."""
        shares = np.arange(self.copies) % self.experts.episode_count
        arrays = {
            "copy_counts": np.bincount(shares, minlength=self.experts.episode_count),
            "obs_scales": self.noise_scales[0],
            "action_scales": self.noise_scales[1],
        }
        if self.logs is not None:
            arrays["logs"] = self.logs
        for name, episodes in (("data", self.data), ("expert", self.experts)):
            arrays[f"{name}_obs"] = episodes.observations.T
            arrays[f"{name}_action"] = episodes.actions.T
            arrays[f"{name}_next_obs"] = episodes.next_observations.T
            arrays[f"{name}_starts"] = episodes.starts
        return arrays


@dataclass(frozen=True)
class Returns:
    """The return of each episode under one reward."""

    experts: np.ndarray
    data: np.ndarray
    copies: np.ndarray  # noisy copies of the experts
    originals: np.ndarray  # for each copy, the return of the expert episode that it copies
    extremes: np.ndarray | None = None  # the least and the most that a transition of the data earns
    offset: float = 0.0  # the part of the lowest expert return that rescaling added


class Sandbox:
    """Runs reward programs in a child process, which starts at the first call and is not given the user's keys.

    Each method raises `Rejection` for a program that fails, or that needs over `seconds` of processor time.
    """

    def __init__(self, samples: Mapping[str, Sample], seconds: float) -> None:
        self._samples = samples
        self._seconds = seconds
        self.process: Child | None = None

    def returns(self, source: str, sample: str, verify: bool = False) -> Returns:
        """Return the program's returns on the named sample. With `verify`, a constant reward is rejected."""
        return Returns(**self._ask("verdict" if verify else "returns", source, sample))

    def rewards(self, source: str, sample: str) -> np.ndarray:
        """Return the program's reward for each transition of the named sample's data."""
        return self._ask("rewards", source, sample)["rewards"]

    def close(self) -> None:
        if self.process is not None:
            process, self.process = self.process, None
            process.kill()

    def _ask(self, want: str, source: str, sample: str) -> dict[str, Any]:
        process = self.process or self._start()
        try:
            process.send({"want": want, "source": source, "sample": sample})
            reply = process.receive()
        except ChildEnded:
            self.close()
            raise Rejection(
                f"the program was stopped at its limit of {self._seconds:g} seconds, or for its use of memory"
            ) from None
        if "rejection" in reply:
            raise Rejection(reply["rejection"])
        return dict(reply)

    def _start(self) -> Child:
        environment = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
        environment |= ALLOCATOR | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "OMP_NUM_THREADS": "1"}
        self.process = process = Child("reflectrl.prof.sandbox_worker:serve", environment)
        all_copies = sum(sample.copies for sample in self._samples.values())
        process.send({"samples": list(self._samples), "seconds": self._seconds})
        for sample in self._samples.values():
            process.send([{"seed": sample.seed, "cache_share": sample.copies / all_copies}, sample.arrays()])
        try:
            process.receive()
        except ChildEnded:
            self.close()
            raise RunError("The process that runs reward code did not start. Is there memory for the data?") from None
        return process
