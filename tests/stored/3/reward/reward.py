# A reward from reflectrl: candidate 1, with a dominance score of 1.000.
# The score says that it prefers the expert, not that it is right: read it before you rely on it.
# Found by: model. Model: python:Script.

def unscaled_reward(obs, action, next_obs):
    return -1.0 * abs(next_obs[0])


def reward(obs, action, next_obs):
    # The offset is paid at every step, so it decides whether an episode should last or end.
    scale, offset = 0.3206322994823965, 2.010608151470833
    return scale * unscaled_reward(obs, action, next_obs) + offset
