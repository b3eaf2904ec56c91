"""Communication among the processes of `accelerate launch`. The first owns the run folder and directs the others."""

import json
import os
from datetime import timedelta
from typing import Any

import torch

from reflectrl.runs.checkpoints import choose_device

PATIENCE = timedelta(days=7)  # how long the other processes wait while the first talks to a hosted model


class ProcessGroup:
    """The processes that train together. A process that was started alone is a group of one."""

    def __init__(self, device: str) -> None:
        self.rank, self.size, self.device = 0, int(os.environ.get("WORLD_SIZE", "1")), choose_device(device)
        if self.size > 1:
            from accelerate import PartialState

            self._state = PartialState(cpu=self.device.type == "cpu", timeout=PATIENCE)
            self.rank, self.device = self._state.process_index, self._state.device

    def share(self, count: int) -> range:
        """Return this process's part of `range(count)`."""
        return range(self.rank, count, self.size)

    def gather(self, value: Any) -> list[Any]:
        """Exchange a JSON value with all processes, and return every process's, by rank."""
        if self.size == 1:
            return [value]
        from accelerate.utils import gather_object

        return [json.loads(text) for text in gather_object([json.dumps(value)])]

    def add_up(self, tensors: list[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the processes."""
        if self.size > 1:
            for work in [torch.distributed.all_reduce(tensor, async_op=True) for tensor in tensors]:
                work.wait()

    def close(self) -> None:
        if self.size > 1:
            self._state.destroy_process_group()
