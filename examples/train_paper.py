"""The settings of the R3L paper's runs of Qwen2.5-1.5B-Instruct (Shi et al., arXiv 2601.03715). NOT RUN by us.

    accelerate launch examples/train_paper.py scienceworld runs/science
    accelerate launch examples/train_paper.py countdown runs/countdown
    accelerate launch examples/train_paper.py dapo-math.jsonl runs/math     (your own export of DAPO-Math-17k)

They are the released code's defaults. The paper reports about 420 GPU-hours for one such run on ALFWorld. It stopped
its runs by hand within 20 epochs, so STEPS is our choice. On ScienceWorld it tested on 13 task types that it did not
train on; ours are the simulator's own test variations of all 30.
"""

import sys

import reflectrl

STEPS = 500
COMMON = {
    "model": "Qwen/Qwen2.5-1.5B-Instruct",
    "method": "r3l",
    "steps": STEPS,
    "problems": 96,
    "group_size": 8,
    "learning_rate": 1e-6,
    "kl": 0.001,
    "alpha": 3,
    "temperature": 1.0,
    "eval_temperature": 0.4,
    "context_tokens": 20_480,
    "reflection_tokens": 4096,
    "heldout_problems": 300,
    "eval_every": 20,
    "parallel": 64,
    "gradient_checkpointing": True,
}
AGENT = {"reply_tokens": 512, "max_turns": 30, "task_kwargs": {"simulators": 16}}
THREE_ATTEMPTS = {"reply_tokens": 4096, "max_turns": 3}  # held-out problems get three too, so this is not pass@1


def settings(task):
    return COMMON | (AGENT if task == "scienceworld" else THREE_ATTEMPTS)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(reflectrl.train(sys.argv[1], out=sys.argv[2], **settings(sys.argv[1])).summary)
