"""Bang-bang state feedback, with each velocity taken as the change over one step."""

K_POSITION = 0.03
K_SPEED = 3.0
K_SPIN = 12.0


def act(obs, memory):
    position, angle = obs
    speed = position - memory.get("position", position)
    spin = angle - memory.get("angle", angle)
    memory["position"], memory["angle"] = position, angle
    return 1 if angle + K_SPIN * spin + K_POSITION * position + K_SPEED * speed > 0 else 0
