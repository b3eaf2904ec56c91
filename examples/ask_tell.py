"""Run the episodes yourself, as on a real rig. Here a simulator stands in for the rig."""

import gymnasium as gym

import reflectrl

rig = gym.make("CartPole-v1")


def run_once(policy, seed):
    observation, _ = rig.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        observation, reward, terminated, truncated, _ = rig.step(policy.act(observation))
        total, over = total + reward, terminated or truncated
    return total


spaces = rig.observation_space, rig.action_space
with reflectrl.AskTell(spaces, model="none", target=500, heldout_episodes=10) as search:
    for trial in search:
        search.tell([run_once(trial.policy, seed) for seed in trial.seeds])

print("held-out return:", search.result.heldout_return)
