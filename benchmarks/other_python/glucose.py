"""simglucose 0.2.11: insulin for a patient with type 1 diabetes. It pins Gym 0.9.4, whose `step` gives four values.

Run as a script with seeds, it prints the returns of the package's basal-bolus controller, which is told of meals.
"""

import json
import sys

from simglucose.analysis.risk import risk_index
from simglucose.controller.basal_bolus_ctrller import BBController
from simglucose.envs import T1DSimEnv

STEPS = 80  # of three minutes


def make():
    return T1DSimEnv("adolescent#001", reward_fun=lambda readings: -risk_index(readings[-1:], 1)[2])


def reference_return(seed):
    env, controller, total = make(), BBController(), 0.0
    env.seed(seed)
    observation, info = env.reset(), {"sample_time": 3, "patient_name": "adolescent#001", "meal": 0}
    for _ in range(STEPS):
        dose = controller.policy(observation, 0, False, **info)
        observation, reward, done, info = env.step(dose.basal + dose.bolus)
        total += reward
        if done:
            break
    return total


if __name__ == "__main__":
    print(json.dumps([reference_return(int(seed)) for seed in sys.argv[1:]]))
