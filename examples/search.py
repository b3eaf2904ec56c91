"""Search from Python, watch it through a callback, and use the policy."""

import gymnasium as gym

import reflectrl


def show_new_bests(event):
    if event.kind == "candidate":
        print(f"after {event.data['episodes']} episodes: {event.data['mean']}, from {event.data['proposer']}")


result = reflectrl.search("CartPole", model="none", callback=show_new_bests)
print("held-out return:", result.heldout_return)

observation, _ = gym.make("CartPole-v1").reset(seed=0)
action, _ = reflectrl.load_policy(result.folder).predict(observation)
print("first action:", action)
