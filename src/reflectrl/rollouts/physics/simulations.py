"""Many copies of an environment's physics, without the work that cannot change a bit of the result."""

import copy
import ctypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import mujoco
import numpy as np
from mujoco.batch import Batch, SimulationError

# `mujoco.set_mjcb_time(None)` only puts the default timer back, so we go to the C library's variable.
TIMER = ctypes.c_void_p.in_dll(ctypes.CDLL(str(next(Path(mujoco.__file__).parent.glob("*mujoco.*")))), "mjcb_time")


class Simulations:
    def __init__(self, environment: Any, count: int, threads: int, with_contact_forces: bool) -> None:
        model = _without_search_for_contacts(environment)
        self.batch = Batch(model, count, threads, persistent=with_contact_forces)
        self.contact_forces = np.zeros((count, 6 * model.nbody))  # MjData.cfrc_ext
        self._substeps, self._data = environment.frame_skip, mujoco.MjData(model)

    def step(self, sims: np.ndarray) -> None:
        """One step of the environment. A failure is left in the batch's status."""
        with suppress(SimulationError):
            self.batch.step(sims, self._substeps)
        if self.batch.persistent:
            # The batch cannot compute these, and a force sensor would read them at another stage of the integrator.
            forces = self._data.cfrc_ext.ravel()
            for sim in sims[self.batch.status[sims] == 0].tolist():
                mujoco.mj_rnePostConstraint(self.batch.model, self.batch.get_data(sim, self._data))
                self.contact_forces[sim] = forces


def _without_search_for_contacts(environment: Any) -> mujoco.MjModel:
    """MuJoCo searches every step for geoms that may touch, even where none can, or only the floor."""
    model = copy.copy(environment.model)
    can_touch = (model.geom_contype[:, None] & model.geom_conaffinity) > 0
    if not can_touch.any():
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_CONTACT
    elif can_touch[1:, 0].all() and not can_touch[:, 1:].any():
        return _with_floor_pairs(environment.fullpath)
    return model


def _with_floor_pairs(path: str) -> mujoco.MjModel:
    """The model with each geom paired with the first, by MuJoCo's rules for mixing their contact parameters."""
    spec = mujoco.MjSpec.from_file(path)
    spec.nstack, spec.memory = -1, 2**20  # ample for two contacts a geom; the default is 14 MB for each simulation
    for number, geom in enumerate(spec.geoms):
        geom.name = str(number)
    floor, *others = spec.geoms
    for geom in others:
        spec.add_pair(
            geomname1=floor.name,
            geomname2=geom.name,
            condim=max(floor.condim, geom.condim),
            margin=floor.margin + geom.margin,
            friction=np.maximum(floor.friction, geom.friction)[[0, 0, 1, 2, 2]],
            solref=(floor.solref + geom.solref) / 2,
            solimp=(floor.solimp + geom.solimp) / 2,
        )
    with warnings.catch_warnings(action="ignore"):  # Gymnasium has shown those of this file
        model = spec.compile()
    for mask in (model.geom_contype, model.geom_conaffinity, model.body_contype, model.body_conaffinity):
        mask[:] = 0
    return model


@contextmanager
def without_timers() -> Iterator[None]:
    """The Python bindings keep MuJoCo's profiler on, which takes a quarter of a small model's step."""
    timer, TIMER.value = TIMER.value, None
    try:
        yield
    finally:
        TIMER.value = timer
