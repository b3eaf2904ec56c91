"""Long steps along one constant at a time, all on the same seeds. A tuning opens with this.

It mends gains that are off by a factor or a sign, and finds the offsets, for which any such step is far too long.
"""

from collections.abc import Generator

import numpy as np

from reflectrl.policy_search.spaces.constants import ConstantSpace

STEP = 1.5  # a factor of 4.5 for a gain
MAX_STRIDES = 3  # after a first step that paid
MAX_ZOOMS, ZOOM = 3, 4
SLIGHT = 0.03  # of the best score: following a smaller lead would wander about a plateau

Probes = Generator[np.ndarray, np.ndarray, None]  # yields probes, and is sent their leads


class Sweep:
    def __init__(self, space: ConstantSpace, starts: np.ndarray) -> None:
        """It begins from the best row of `starts`. Only a sweep from one known place looks closely at its peaks."""
        self._space, self.best, self._script = space, starts[0], self._run(starts[1:])
        self._zooms = len(starts) == 1
        self.is_over = not space.size
        self.probes = next(self._script, np.empty((0, 0)))  # the rows of constants to try next

    def tell(self, best_score: float, scores: np.ndarray) -> None:
        leads = scores - best_score
        leads[abs(leads) <= SLIGHT * abs(best_score)] = 0
        if leads.max() > 0:
            self.best = self.probes[leads.argmax()]
        try:
            self.probes = self._script.send(leads)
        except StopIteration:
            self.is_over = True

    def _run(self, others: np.ndarray) -> Probes:
        space = self._space
        if len(others):
            yield others
        # A loop with several gains too high stays unstable until all of them come down.
        loop_gain = STEP * np.sign(self.best) * space.is_gain
        if np.count_nonzero(loop_gain) > 1:
            yield space.moved(self.best, np.array([-loop_gain, loop_gain]))
        for axis in range(space.size):
            before = self.best
            if (yield from self._bracket(axis)):
                yield from self._stride(axis, before)

    def _bracket(self, axis: int) -> Generator[np.ndarray, np.ndarray, bool]:
        """Step both ways: further if nothing changes, closer while both lose. Returns whether a long step paid."""
        space, before = self._space, self.best
        both_ways = np.outer([STEP, -STEP], np.arange(space.size) == axis)
        leads = yield space.moved(before, both_ways)
        if is_flat := not leads.any():
            yield space.moved(before, 2 * both_ways)
        if is_flat or self.best is not before or not self._zooms:
            return self.best is not before
        for zooms in range(1, MAX_ZOOMS + 1):
            wider_loss, probes = -leads.mean(), space.moved(before, both_ways / ZOOM**zooms)
            leads = yield probes
            if self.best is not before or -leads.mean() < wider_loss / 2:
                break
        # Near a smooth peak, a step of a quarter loses a sixteenth. This peak is far narrower than a gain's.
        if zooms > 1 and (unit := np.ptp(probes[:, axis])):
            space.narrow(axis, self.best[axis], unit)
        return False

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
