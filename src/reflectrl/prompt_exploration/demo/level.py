"""A BabyAI level: carry the ball or the key to one of two boxes. Putting anything down ends the episode."""

from typing import Any

import numpy as np
from minigrid.core.constants import COLOR_NAMES
from minigrid.envs.babyai.core.roomgrid_level import RejectSampling, RoomGridLevel
from minigrid.envs.babyai.core.verifier import ObjDesc, PutNextInstr

LOADS = ("ball", "key")
ROOM_SIZE = 7
MAX_STEPS = 32
VIEW = 7


class DeliveryRoom(RoomGridLevel):
    """`goal` is what to carry and the colour of its box; without it, every episode has its own."""

    def __init__(self, goal: tuple[str, str] | None = None) -> None:
        self.goal = goal
        self.delivered: Any = None
        self._map: np.ndarray | None = None
        super().__init__(
            room_size=ROOM_SIZE, num_rows=1, num_cols=1, max_steps=MAX_STEPS, render_mode="rgb_array", highlight=False
        )

    def gen_mission(self) -> None:
        load, colour = self.goal or (self._rand_elem(LOADS), self._rand_color())
        self.other_colour = self._rand_elem([other for other in COLOR_NAMES if other != colour])
        things = [("box", colour), ("box", self.other_colour), *((kind, self._rand_color()) for kind in LOADS)]
        self.instrs = PutNextInstr(ObjDesc(load), ObjDesc("box", colour))
        self.delivered = self._map = None
        while True:
            self.place_agent()
            placed: list[Any] = [self.add_object(0, 0, *thing)[0] for thing in things]
            try:
                self.check_objs_reachable()
                self.validate_instrs(self.instrs)
                return
            except RejectSampling:  # caught here, because BabyAI would print every rejection
                for thing in placed:
                    column, row = thing.cur_pos
                    self.grid.set(column, row, None)

    def step(self, action: Any) -> Any:
        if action > self.actions.forward:  # it may change a cell
            self._map = None
        held = self.carrying
        observation, reward, terminated, truncated, info = super().step(int(action))
        self.delivered = None if self.carrying else held
        return observation, reward, terminated or self.delivered is not None, truncated, info

    def gen_obs(self) -> dict[str, Any]:
        """Minigrid's observation, sliced from one array. That is exact here, as only outer walls block the view."""
        if self._map is None:
            self._map = np.zeros((ROOM_SIZE + 2 * VIEW, ROOM_SIZE + 2 * VIEW, 3), np.uint8)
            self._map[VIEW:-VIEW, VIEW:-VIEW] = self.grid.encode()
        left, top = (VIEW + edge for edge in self.get_view_exts()[:2])
        image = np.rot90(self._map[left : left + VIEW, top : top + VIEW], -(self.agent_dir + 1)).copy()
        if self.carrying:
            image[VIEW // 2, -1] = self.carrying.encode()
        return {"image": image, "direction": self.agent_dir}


def caption(env: DeliveryRoom) -> str:
    if env.carrying:
        return f"carries the {env.carrying.type}"
    if not env.delivered:
        return "walks"
    x, y = env.delivered.cur_pos
    around = [env.grid.get(*place) for place in ((x - 1, y), (x + 1, y), (x, y - 1), (x, y + 1))]
    boxes = [f"the {cell.color} box" for cell in around if cell and cell.type == "box"]
    return f"leaves the {env.delivered.type} next to {' and '.join(boxes) or 'no box'}"
