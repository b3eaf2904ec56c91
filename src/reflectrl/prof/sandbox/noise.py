"""Noisy copies of an expert episode, made a batch at a time so that any number of them fits in memory."""

from collections.abc import Iterator, Sequence

import numpy as np

from reflectrl.prof.programs.evaluation import Batch


class NoisyCopies:
    """Yields the same noisy copies of one episode on every pass.

    The first `cache_bytes` of noise are kept, and the rest is drawn again from its seed.
    """

    def __init__(
        self, episode: Batch, scales: tuple[np.ndarray, np.ndarray], count: int, seed: list[int], cache_bytes: int
    ) -> None:
        self._episode = episode
        self._scales = np.concatenate(scales).astype(np.float32)
        self._count = count
        self._seed = seed
        self._room = cache_bytes
        self._cache: dict[int, np.ndarray] = {}

    def batches(self, size: int, read: Sequence[set[int] | None] = (None,) * 3) -> Iterator[tuple[int, Batch]]:
        """Yield the number of copies in each batch of about `size` transitions, and the batch itself.

        A batch is ordered by step, then by copy. Only the entries in `read` get noise. Each batch overwrites the one
        before.
        """
        entries, steps = self._episode[0].shape
        per_batch = max(1, size // steps)
        clean: list[np.ndarray] = []
        for first in range(0, self._count, per_batch):
            copies = min(per_batch, self._count - first)
            if not clean or copies != per_batch:
                clean = [np.repeat(part.astype(float), copies, axis=1) for part in self._episode]
                obs, action, next_obs = (part.copy() for part in clean)
            noise = self._noise(first, copies)
            # One step's next_obs is the next step's obs, so they share their noise.
            shifts = noise[:entries, :-copies], noise[entries:, :-copies], noise[:entries, copies:]
            for noisy, base, shift, wanted in zip((obs, action, next_obs), clean, shifts, read, strict=True):
                for rows in [slice(None)] if wanted is None else [slice(row, row + 1) for row in wanted]:
                    np.add(base[rows], shift[rows], out=noisy[rows])
            yield copies, (obs, action, next_obs)

    def _noise(self, first: int, copies: int) -> np.ndarray:
        if first in self._cache:
            return self._cache[first]
        entries, steps = self._episode[0].shape
        generator = np.random.default_rng([*self._seed, first])
        noise = generator.standard_normal((len(self._scales), (steps + 1) * copies), np.float32)
        noise *= self._scales[:, None]
        # The last action and the final observation stay clean, so that reaching a goal survives.
        noise[:entries, -copies:] = 0
        noise[entries:, -2 * copies :] = 0
        if noise.nbytes <= self._room:
            self._room -= noise.nbytes
            self._cache[first] = noise
        return noise
