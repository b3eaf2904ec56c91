# A reward from reflectrl: candidate 1, with a dominance score of 0.975.
# The score says that it prefers the expert, not that it is right: read it before you rely on it.
# Found by: model. Model: python:Script.

def reward(obs, action, next_obs):
    return -1.0 * abs(next_obs[0])
