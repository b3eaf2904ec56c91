import numpy as np
import pytest
from minigrid.minigrid_env import MiniGridEnv
from pde import toy

import reflectrl
from reflectrl.pde import demo
from reflectrl.pde.demo import DeliveryRoom


def test_the_fast_observation_equals_minigrids(capsys):
    env, rng, carried = DeliveryRoom(), np.random.default_rng(0), 0
    for seed in range(60):
        observation, ended = env.reset(seed=seed)[0], False
        while True:
            np.testing.assert_array_equal(observation["image"], MiniGridEnv.gen_obs(env)["image"])
            if ended:
                break
            observation, _, terminated, truncated, _ = env.step(rng.integers(7))
            ended, carried = terminated or truncated, carried + bool(env.carrying)
    assert carried > 10 and capsys.readouterr().out == ""


@pytest.mark.slow
def test_a_briefly_cloned_demo_fails_under_its_prompt_and_is_rescued(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, value in {"DEMONSTRATIONS": 1200, "GRADIENT_STEPS": 1200, "WORDINGS_PER_VERB": 4}.items():
        monkeypatch.setattr(demo, name, value)
    model = toy.Supervisor("Shift the ball over to the blue box.", "Put the ball beside the blue box.")
    options = {"rounds": 1, "episodes": 900, "heldout_episodes": 60, "eval_every": 20}
    result = reflectrl.explore("demo", model=model, out=tmp_path / "run", **options)
    assert result.heldout_before <= 0.05 and result.heldout_after >= 0.5
    assert result.best_prompt == model.proposals[0]
    assert "carries the key" in model.asked[0]

    monkeypatch.delattr(demo, "clone_policy")
    assert demo.demo_task().prompt == result.prompt, "the second time, the policy comes from the cache"
