"""The vector that the papers' methods search: a policy's parameters, or a random projection of them."""

import numpy as np

from reflectrl.errors import InputError
from reflectrl.policies.policy import Policy, PolicyForm

WARMUP_SPREAD = 3.0
MAX_PROJECTION_CELLS = 20_000_000


class Coordinates:
    def __init__(self, form: PolicyForm, projection: int | None = None, seed: int = 0) -> None:
        self.form = form
        self.size = projection or form.size
        self.basis: np.ndarray | None = None
        if projection is None:
            return
        if form.choices:
            raise InputError("A table cannot be projected. Leave out --projection, or add --policy linear.")
        largest = min(form.size, MAX_PROJECTION_CELLS // form.size)
        if projection > largest:
            raise InputError(f"The policy has {form.size} parameters, so --projection can be at most {largest}.")
        # ProPS: orthonormal columns from the QR factors of a Gaussian matrix.
        self.basis = np.linalg.qr(np.random.default_rng([seed, projection]).normal(size=(form.size, projection)))[0]

    def policy(self, vector: np.ndarray) -> Policy:
        return Policy(self.form, vector if self.basis is None else self.basis @ vector)

    def vector(self, policy: Policy) -> np.ndarray:
        return policy.params if self.basis is None else np.round(policy.params @ self.basis, 9)

    def draw(self, random: np.random.Generator) -> Policy:
        """A warm-up policy, as the papers draw it."""
        if self.form.choices:
            return self.policy(random.choice(self.form.choices, self.size))
        return self.policy(random.normal(0, WARMUP_SPREAD, self.size).round(1))
