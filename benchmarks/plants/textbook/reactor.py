"""PID with the derivative on the measurement, and the integral held within the actuator's range."""

KP = 100.0
KI = 50.0
KD = 100.0
BIAS = 299.0


def act(obs, memory):
    concentration, error = obs[0], obs[0] - obs[2]
    slope = concentration - memory.get("last", concentration)
    memory["last"] = concentration
    memory["integral"] = min(302.0, max(295.0, memory.get("integral", BIAS) + KI * error))
    return memory["integral"] + KP * error + KD * slope
