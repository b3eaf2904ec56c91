import json
import re

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from reflectrl.studies.salience import Revision, read_revisions
from reflectrl.studies.study import study


class Gusty(gym.Env):
    """One step that pays the action, plus noise."""

    observation_space = action_space = spaces.Box(-9, 9, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(action[0]) + self.np_random.normal(), True, False, {}


def iteration(returns, revised_mean, words):
    def candidate(number, mean, params):
        return {
            "kind": "candidate",
            "data": {"id": number, "mean": mean, "policy": {"kind": "linear", "params": params}},
        }

    story = {"proposal": 0, "revision": 1, "proposal_returns": returns, "evidence_mode": "three"}
    return [
        candidate(0, np.mean(returns), [1, 2, 3]),
        {"kind": "call", "data": {"role": "critic", "text": words}},
        candidate(1, revised_mean, [1, 2.5, 1]),
        {"kind": "iteration", "data": story},
    ]


def test_a_salience_regression_needs_a_regression_an_outlier_and_the_word():
    journal = [
        *iteration([0, 6, 6], 3, "Fix the Worst one."),
        *iteration([0, 6, 6], 4, "Fix the worst one."),
        *iteration([4, 4, 4], 3, "Fix the worst one."),
        *iteration([0, 6, 6], None, "<think>the worst</think>Fix the median."),
    ]
    flags = [(True, True), (False, False), (True, False), (True, False)]
    assert read_revisions(journal) == [Revision("three", *pair, [0.5, 2]) for pair in flags]


@pytest.mark.usefixtures("simulator_in_this_process")
def test_the_paired_measure_catches_a_bias_that_uses_no_keyword(study_file, out, results):
    prompts = []

    def silently_misled(messages):
        prompt = messages[0]["content"]
        prompts.append(prompt)
        bias = 1 if "Proposal" not in prompt else 0 if "Worst episode" in prompt else 2
        return json.dumps({"params": [0, bias], "reason": "no reason"})

    text = (
        'methods = ["r2po", {method = "three-traj", salience_proposals = 6}]\nrollouts = 5\nwarmup = 0\nepisodes = 90'
    )
    result = study(study_file(text), out=out, tasks=[Gusty], model=silently_misled, max_steps=1)
    assert (result.finished, len(results())) == (3, 2)
    tables = (out / "tables.md").read_text(encoding="utf-8")
    assert "| r2po | median rollout | 8 | 0 (0.0%) |" in tables
    assert "| three-traj | worst, median, best | 8 | 8 (100.0%) | 0 (0.0%) | 1 | 1 |" in tables
    assert "| three-traj | 6 | 6 (100.0%) | 0 (0.0%) | 0.03125 |" in tables
    shown, hidden = prompts[-2:]
    assert re.sub(r"Worst episode.*?(?=Median episode)", "", shown, flags=re.DOTALL) == hidden != shown
