"""PID about the holding current, with a filtered derivative on the measurement."""

KP = 0.15
KI = 0.003
KD = 0.8
SMOOTHING = 0.3  # in [0, 0.95]
BIAS = 0.8


def act(obs, memory):
    gap, setpoint = obs
    change = gap - memory.get("last", gap)
    memory["last"] = gap
    memory["speed"] = SMOOTHING * memory.get("speed", 0.0) + (1 - SMOOTHING) * change
    memory["integral"] = memory.get("integral", BIAS) + KI * (gap - setpoint)
    return memory["integral"] + KP * (gap - setpoint) + KD * memory["speed"]
