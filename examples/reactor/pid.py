"""The controller that runs the reactor today: a PID on the concentration."""

KP = 100.0
KI = 50.0
KD = 100.0


def act(obs, memory):
    concentration, _, setpoint = obs
    error = concentration - setpoint
    slope = concentration - memory.get("last", concentration)
    memory["last"] = concentration
    memory["integral"] = min(302.0, max(295.0, memory.get("integral", 299.0) + KI * error))
    return memory["integral"] + KP * error + KD * slope
