import shutil
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np
import pytest

from reflectrl.policies.kinds import choose_form
from reflectrl.policies.policy import Policy
from reflectrl.rollouts.backends import open_backend
from reflectrl.rollouts.workers import Workers
from reflectrl.tasks.loading import load_task


class OpenTask:
    """A task with its chosen back end, and the plain Gymnasium loop to compare that with."""

    def __init__(self, stack, reference, workers=1, episode_timeout=600, **facts):
        self.task = load_task(reference, **facts)
        backend = open_backend(self.task, workers=workers, episode_timeout=episode_timeout)
        self.backend = stack.enter_context(closing(backend))
        self.plain = stack.enter_context(closing(Workers(self.task)))

    def policy(self, params, kind=None, hidden=8):
        return Policy(choose_form(self.task.observation, self.task.action, kind, hidden), params)

    def random_policies(self, seed=0, scale=1.0):
        """The default form, a linear policy and two MLPs."""
        random, policies = np.random.default_rng(seed), []
        for kind, hidden in [(None, 0), ("linear", 0), ("mlp", 3), ("mlp", 8)]:
            form = choose_form(self.task.observation, self.task.action, kind, hidden)
            policies.append(Policy(form, form.random_params(random, scale)))
        return policies

    def assert_agrees(self, policies, seeds, tolerance=0.0):
        """With the plain loop, step by step, and with itself when it does not record."""
        results = self.backend.evaluate(policies, seeds, record=True)
        self.assert_same(results, self.plain.evaluate(policies, seeds, record=True), tolerance)
        for unrecorded, recorded in zip(self.backend.evaluate(policies, seeds), results, strict=True):
            assert not unrecorded.trajectories
            assert np.array_equal(unrecorded.returns, recorded.returns)
        return results

    @staticmethod
    def assert_same(results, wanted_results, tolerance=0.0):
        for got, wanted in zip(results, wanted_results, strict=True):
            assert got.failure == wanted.failure
            assert np.array_equal(got.lengths, wanted.lengths)
            assert (abs(got.returns - wanted.returns) <= tolerance * wanted.lengths).all()
            for ours, theirs in zip(got.trajectories, wanted.trajectories, strict=True):
                assert ours.terminated is theirs.terminated
                for field in ("observations", "actions", "rewards"):
                    np.testing.assert_allclose(getattr(ours, field), getattr(theirs, field), 0, tolerance, strict=True)


@pytest.fixture
def open_task():
    with ExitStack() as stack:
        yield lambda *arguments, **options: OpenTask(stack, *arguments, **options)


@pytest.fixture
def awkward(tmp_path, monkeypatch):
    """Names a simulator of awkward.py, copied into a folder beside the current one."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my plant").mkdir()
    file = shutil.copy(Path(__file__).with_name("awkward.py"), tmp_path / "my plant")
    return lambda name: f"{file}:{name}"
