"""PI with an inverse of the backlash: a kick in the direction in which the error last left a dead band."""

KP = 0.8
KI = 0.2
KICK = 3.0
DEAD_BAND = 0.5
BIAS = 45.0


def act(obs, memory):
    flow, setpoint = obs
    error = setpoint - flow
    if abs(error) > DEAD_BAND:
        memory["direction"] = 1.0 if error > 0 else -1.0
    memory["integral"] = min(100.0, max(0.0, memory.get("integral", BIAS) + KI * error))
    return memory["integral"] + KP * error + KICK * memory.get("direction", 0.0)
