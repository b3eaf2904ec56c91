import numpy as np
import pytest
from prof.toy import GOAL, episodes

from reflectrl.prof import sandbox as client
from reflectrl.prof import sandbox_worker as worker
from reflectrl.prof.reward_code import Rejection


@pytest.fixture
def no_child(monkeypatch):
    """Score programs in this process, which saves starting two for each run. test_scoring.py tests the real child."""

    def ask(sandbox, want, source, name):
        sample = sandbox._samples[name]
        scored = worker.Sample({"seed": sample.seed, "cache_share": 1}, sample.arrays())
        answer = worker._answer({"want": want, "source": source}, scored)
        if "rejection" in answer:
            raise Rejection(answer["rejection"])
        return answer

    monkeypatch.setattr(client.Sandbox, "_ask", ask)


@pytest.fixture
def logs(tmp_path):
    """The keyword arguments of `design_reward` for the toy logs, sized for a quick run."""
    generator = np.random.default_rng(0)
    np.savez(tmp_path / "data.npz", **episodes(generator.uniform(-0.3, 0.5, 40), 0.5, generator))
    np.savez(tmp_path / "expert.npz", **episodes([1.0], 0.0, generator))
    (tmp_path / "task.md").write_text(GOAL)
    files = {"data": tmp_path / "data.npz", "expert": tmp_path / "expert.npz", "describe": tmp_path / "task.md"}
    return files | {"copies": 100, "candidates": 2, "tuning": 0}
