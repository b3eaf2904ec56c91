"""Seconds for one GRPO step, ours against TRL's, on the same model, prompts, batch and precision.

The two take turns in one process. The reward is a checksum of the reply, so that no group is flat and none is skipped.
"""

import csv
import tempfile
import time
import zlib
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch

import reflectrl
from reflectrl.r3l.settings import DEFAULT_MODEL
from reflectrl.r3l.tasks.problems import RULES

PROBLEMS, GROUP, REPLY_TOKENS, RANK, STEPS = 2, 8, 16, 8, 4
with (Path(__file__).parents[2] / "examples" / "train_sums.csv").open() as file:
    QUESTIONS = [row["problem"] for row in csv.DictReader(file)]


def checksum(reply):
    return zlib.crc32(reply.encode()) / 2**32


class Questions:
    rules, max_turns = RULES, 1
    train_problems, heldout_problems = QUESTIONS, ()

    def reset(self, problem):
        return None, problem

    def step(self, state, reply):
        return "", checksum(reply), True


def ours(model, folder):
    ends = []
    reflectrl.train(
        Questions, model=model, method="grpo", kl=0, lora_rank=RANK, problems=PROBLEMS, group_size=GROUP, steps=STEPS,
        reply_tokens=REPLY_TOKENS, precision="float32", out=Path(folder, "ours"),
        callback=lambda event: event.kind == "progress" and ends.append(time.perf_counter()),
    )  # fmt: skip
    return ends


def theirs(model, folder):
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends = []

    class Clock(TrainerCallback):
        def on_step_end(self, *_, **__):
            ends.append(time.perf_counter())

    config = GRPOConfig(
        folder, per_device_train_batch_size=PROBLEMS * GROUP, num_generations=GROUP, max_completion_length=REPLY_TOKENS,
        max_steps=STEPS, beta=0, learning_rate=1e-4, bf16=False, gradient_checkpointing=False, save_strategy="no",
        report_to="none", disable_tqdm=True, use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": "float32"},
    )  # fmt: skip
    prompts = [[{"role": "system", "content": RULES}, {"role": "user", "content": text}] for text in QUESTIONS]
    trainer = GRPOTrainer(
        model,
        reward_funcs=lambda completions, **_: [checksum(reply[0]["content"]) for reply in completions],
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear"),
        callbacks=[Clock()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return ends


def main(model: str = DEFAULT_MODEL) -> None:
    seconds = {}
    for label, train in (("reflectrl", ours), ("TRL", theirs)):
        with tempfile.TemporaryDirectory() as scratch:
            times = train(model, scratch)
        steps = [end - start for start, end in pairwise(times)]  # the first step warms up
        seconds[label] = median(steps)
        print(
            f"{label:10} {seconds[label]:.2f} s a step, the median of {[round(step, 2) for step in steps]}", flush=True
        )
    print(f"TRL's step takes {seconds['TRL'] / seconds['reflectrl']:.2f} times as long.")
