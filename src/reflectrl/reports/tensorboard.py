"""A callback that logs any run to TensorBoard."""

from pathlib import Path
from typing import Any

from reflectrl.base.errors import require_extra
from reflectrl.runs.run import Event


class TensorBoardLogger:
    """A callback that writes a run's progress as TensorBoard scalars. It needs the `tensorboard` extra.

    Pass it to any job as `callback=`. The logs go to `folder`, by default `tensorboard` inside the run's folder. A
    resumed run adds only what is new.

    Examples:
        >>> logger = reflectrl.TensorBoardLogger()
        >>> result = reflectrl.search("Nim", model="none", episodes=50, callback=logger)
        >>> (result.folder / "tensorboard").is_dir()
        True
    """

    def __init__(self, folder: str | Path | None = None) -> None:
        require_extra("tensorboard", "tensorboard")
        self._folder = folder
        self._target = Path()
        self._writer: Any = None
        self._calls = 0

    def __call__(self, event: Event) -> None:
        data = event.data
        if event.kind == "opened":
            self.close()
            self._target = Path(self._folder or Path(data["folder"], "tensorboard"))
            self._calls = 0
        self._calls += event.kind == "call"
        if event.replayed:
            return
        if event.kind == "iteration" and "episodes" in data:
            self._log("search", {name: data.get(name) for name in ("reward", "best")}, data["episodes"])
        elif event.kind == "call":
            spent = {name: data.get(name) for name in ("prompt_tokens", "completion_tokens", "cost")}
            self._log("calls", spent, self._calls)
        elif event.kind == "progress":
            self._log(data["stage"], data["figures"], data["done"])
        elif event.kind == "finished":
            self._log("summary", data, 0)
            self.close()

    def close(self) -> None:
        """Close the log. The end of a run does this too."""
        if self._writer:
            self._writer.close()
            self._writer = None

    def _log(self, group: str, values: dict[str, Any], step: float) -> None:
        from tensorboard.summary import Writer

        self._writer = self._writer or Writer(str(self._target))
        for name, value in values.items():
            if isinstance(value, int | float):
                self._writer.add_scalar(f"{group}/{name}", value, int(step))
        self._writer.flush()
