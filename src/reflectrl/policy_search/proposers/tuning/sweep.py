"""The opening of a tuning: long steps along one constant at a time, on one seed.

It mends gains that are off by a factor or a sign, and finds the offsets, which no such step can do anything but harm.
"""

from collections.abc import Generator

import numpy as np

from reflectrl.policy_search.spaces.constants import ConstantSpace

STEP = 1.5  # a factor of 4.5 for a gain
MAX_STRIDES = 3  # after a first step that paid
MAX_ZOOMS, ZOOM = 3, 4

Probes = Generator[np.ndarray, np.ndarray, None]  # yields probes, and is sent their leads


class Sweep:
    def __init__(self, space: ConstantSpace) -> None:
        self._space, self.best, self._script = space, space.start, self._run()
        self.is_over = not space.size
        self.probes = next(self._script, np.empty((0, 0)))  # the rows of constants to try next

    def tell(self, leads: np.ndarray) -> None:
        """How far each of the probes is ahead of the best."""
        if leads.max() > 0:
            self.best = self.probes[leads.argmax()]
        try:
            self.probes = self._script.send(leads)
        except StopIteration:
            self.is_over = True

    def _run(self) -> Probes:
        space = self._space
        # A loop with several gains too high stays unstable until all of them come down.
        loop_gain = STEP * np.sign(self.best) * space.is_gain
        if np.count_nonzero(loop_gain) > 1:
            yield space.moved(self.best, np.array([-loop_gain, loop_gain]))
        for axis in range(space.size):
            before = self.best
            if (yield from self._bracket(axis)):
                yield from self._stride(axis, before)

    def _bracket(self, axis: int) -> Generator[np.ndarray, np.ndarray, bool]:
        """Step both ways, and closer while that loses nearly as much. Returns whether the full step paid."""
        space, before, wider_loss = self._space, self.best, np.inf
        both_ways = np.outer([STEP, -STEP], np.arange(space.size) == axis)
        for zooms in range(MAX_ZOOMS + 1):
            probes = space.moved(before, both_ways / ZOOM**zooms)
            loss = -(yield probes).mean()
            if self.best is not before or not loss or (zooms and loss < wider_loss / 2):
                break
            wider_loss = loss
        if zooms > 1 and (unit := np.ptp(probes[:, axis]) / 2):
            space.narrow(axis, self.best[axis], unit)
        return self.best is not before and not zooms

    def _stride(self, axis: int, before: np.ndarray) -> Probes:
        """Go on in the direction that paid. A gain that wants to shrink may have the wrong sign."""
        space, along = self._space, np.arange(self._space.size) == axis
        step = STEP * np.sign(self.best - before) * along
        is_shrinking = space.is_gain[axis] and abs(self.best[axis]) < abs(before[axis])
        flipped = [space.values(space.points(np.where(along, -before, before)))] if is_shrinking else []
        for _ in range(MAX_STRIDES):
            leads = yield np.array([space.moved(self.best, step), *flipped])
            if leads[0] <= 0 or leads.argmax():
                return
            flipped = []
