"""PI with a resonator at the roll's frequency, which is 0.04 turns a step."""

import math

KP = 0.3
KI = 0.02
K_RESONANT = 0.03
LEAD = 0.8  # in [0, 3]
BIAS = 25.0


def act(obs, memory):
    tension, setpoint = obs
    error = setpoint - tension
    angle = memory["angle"] = memory.get("angle", 0.0) + math.tau * 0.04
    memory["integral"] = min(60.0, max(0.0, memory.get("integral", BIAS) + KI * error))
    memory["cos"] = memory.get("cos", 0.0) + K_RESONANT * error * math.cos(angle)
    memory["sin"] = memory.get("sin", 0.0) + K_RESONANT * error * math.sin(angle)
    resonant = memory["cos"] * math.cos(angle + LEAD) + memory["sin"] * math.sin(angle + LEAD)
    return memory["integral"] + KP * error + resonant
