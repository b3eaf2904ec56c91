import pytest
import torch

from reflectrl.r3l.agent import Turn
from reflectrl.r3l.formulas import standardised
from reflectrl.r3l.groups import Sample
from reflectrl.r3l.trainer import Pass


@pytest.mark.slow
def test_the_grpo_loss_and_its_gradient_are_trls(make_trainer, tiny, tmp_path):
    trl = pytest.importorskip("trl")
    from datasets import Dataset

    trainer = make_trainer(method="grpo", kl=0.04, temperature=0.8)
    agent = trainer.weights.agent
    contexts, replies = [(5, 6, 7), (5, 6, 7), (8,), (8,)], [(1, 2, 256), (3, 256), (4, 9, 9, 9), (256,)]
    advantages = standardised([1, 0]) + standardised([0.2, 0.9])
    samples = [Sample([Turn(*turn)], a) for *turn, a in zip(contexts, replies, advantages, strict=True)]
    torch.manual_seed(0)
    with torch.no_grad():  # far enough from the present weights for clipping and KL to matter
        now = agent.log_probs([sample.turns for sample in samples], 0.8)
        sampled, initial = ([each + 0.4 * torch.randn_like(each) for each in now] for _ in range(2))
    ours = trainer.learner.loss(Pass(samples, sampled, initial), count=4, tokens=10)

    config = trl.GRPOConfig(
        tmp_path, beta=0.04, temperature=0.8, loss_type="dapo", use_bias_correction_kl=False, use_cpu=True, bf16=False,
        gradient_checkpointing=False, report_to="none",
    )  # fmt: skip
    data = Dataset.from_dict({"prompt": ["unused"]})
    reference = trl.GRPOTrainer(tiny, lambda **_: [], args=config, train_dataset=data)
    reference.model.eval()

    def padded(rows, side="right"):
        return torch.nn.utils.rnn.pad_sequence(list(map(torch.as_tensor, rows)), True, padding_side=side)

    batch = {
        "prompt_ids": padded(contexts, "left"),
        "prompt_mask": padded([[1] * len(row) for row in contexts], "left"),
        "completion_ids": padded(replies),
        "completion_mask": padded([[1] * len(row) for row in replies]),
        "advantages": torch.tensor(advantages),
        "old_per_token_logps": padded(sampled),
        "ref_per_token_logps": padded(initial),
        "num_items_in_batch": torch.tensor(10),
    }
    theirs = reference.compute_loss(reference.model, batch)
    torch.testing.assert_close(ours, theirs)
    gradients = [
        torch.autograd.grad(loss, list(model.parameters()))
        for loss, model in ((ours, agent.model), (theirs, reference.model))
    ]
    torch.testing.assert_close(*gradients)
