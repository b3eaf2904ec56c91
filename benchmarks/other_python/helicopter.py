"""controlgym 1.0.0: a helicopter with one sensor and two inputs. It pins Gymnasium 0.29.1 and NumPy 1.

Run as a script with seeds, it prints the returns of the package's LQG controller, which knows the model and the start.
"""

import json
import sys
import warnings

import controlgym

STEPS = 100
warnings.simplefilter("ignore")  # importing the package turns every warning into an error, its own too


def make():
    return controlgym.make("he1", n_steps=STEPS)


def reference_return(env, controller, seed):
    estimate, total = env.reset(seed=seed)[1]["state"], 0.0
    for _ in range(STEPS):
        action = controller.select_action(estimate)
        observation, reward, *_ = env.step(action)
        estimate, total = controller.evolve_state_estimate(estimate, action, observation), total + reward
    return total


if __name__ == "__main__":
    plant = make()
    lqg = controlgym.controllers.LQG(plant)
    print(json.dumps([reference_return(plant, lqg, int(seed)) for seed in sys.argv[1:]]))
