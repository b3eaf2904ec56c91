"""A thermostat with hysteresis."""

ON_ABOVE = 1.0
OFF_BELOW = 1.0


def act(obs, memory):
    temperature, setpoint = obs
    if temperature > setpoint + ON_ABOVE:
        memory["on"] = 1
    elif temperature < setpoint - OFF_BELOW:
        memory["on"] = 0
    return memory.get("on", 0)
