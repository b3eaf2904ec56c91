"""Where an `explore` run's randomness comes from."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from reflectrl.runs.run import derive_seed


def episode_seed(*parts: object, heldout: bool = False) -> int:
    """Held-out seeds are odd and all others even, so that no search ever meets one."""
    return derive_seed(*parts) // 2 * 2 + heldout


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, which a user's policy draws from, and put them back afterwards."""
    torch = sys.modules.get("torch")
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    if torch:
        torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        if torch:
            torch.set_rng_state(torch_state)
