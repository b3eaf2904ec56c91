"""For `accelerate launch`: resume a run, and write down how much of the model and optimiser this process holds."""

import os
import sys
from pathlib import Path

import reflectrl
from reflectrl.r3l.trainer import Learner

learn = Learner.learn


def learn_and_measure(self, samples):
    learnt = learn(self, samples)
    models = self._weights.agent.model, self._weights._frozen
    tensors = [weight for model in models for weight in model.parameters()]
    tensors += [state[key] for state in self._optimiser.state.values() for key in ("exp_avg", "exp_avg_sq")]
    held = sum(tensor.to_local().untyped_storage().nbytes() for tensor in tensors)
    Path(f"share-{os.environ['RANK']}").write_text(str(held / sum(4 * tensor.numel() for tensor in tensors)))
    return learnt


Learner.learn = learn_and_measure
reflectrl.resume(sys.argv[1], steps=int(sys.argv[2]))
