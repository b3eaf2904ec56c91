"""PID with the derivative on the measurement, and the integral held within the actuator's range."""

KP = 0.25
KI = 0.03
KD = 0.5
BIAS = 10.0


def act(obs, memory):
    temperature, setpoint = obs
    error = setpoint - temperature
    slope = temperature - memory.get("last", temperature)
    memory["last"] = temperature
    memory["integral"] = min(30.0, max(0.0, memory.get("integral", BIAS) + KI * error))
    return memory["integral"] + KP * error - KD * slope
