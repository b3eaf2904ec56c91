"""PI on the current with feed-forward of the back EMF, from the data sheet for a bandwidth of 8,000 rad/s."""

KP = 0.532
KI = 0.0448
BACK_EMF = 1.1


def act(obs, memory):
    omega, error = obs[0], obs[5] - obs[2]
    memory["integral"] = memory.get("integral", 0.0) + KI * error
    return KP * error + memory["integral"] + BACK_EMF * omega
