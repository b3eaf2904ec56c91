import pytest

from reflectrl import resume, search
from reflectrl.reports.tensorboard import TensorBoardLogger

accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")


def test_a_resumed_run_logs_each_iteration_once(out, guesser):
    logger = TensorBoardLogger()

    def interrupt(event):
        logger(event)
        if event.kind == "iteration" and event.data["iteration"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search("Nim", method="props", model=guesser, iterations=4, rollouts=3, out=out, callback=interrupt)
    resume(out, model=guesser, callback=logger)
    logs = accumulator.EventAccumulator(str(out / "tensorboard")).Reload()
    assert sorted(point.step for point in logs.Tensors("search/best")) == [3, 6, 9, 12]
    assert sorted(point.step for point in logs.Tensors("calls/prompt_tokens")) == [1, 2, 3, 4]
    assert len(logs.Tensors("summary/heldout_return")) == 1
