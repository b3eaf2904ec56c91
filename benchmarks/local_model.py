"""The embedded model against transformers' plain `generate`, on the prompts of a short R2PO run on CartPole.

It prints CPU seconds on one thread. Results are kept in benchmarks/out/local_model/; delete it to measure again.
"""

import json
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import reflectrl
from reflectrl.base.files import write_json
from reflectrl.models.chat import Request
from reflectrl.models.local.engine import load_engine
from reflectrl.models.local.loading import load_pretrained
from reflectrl.models.local.model import TEXT_MODEL

OUT = Path(__file__).parent / "out" / "local_model"
ITERATIONS = 2
WARM_UP = Request([{"role": "user", "content": "Say hello."}])


def stored(name, measure):
    path = OUT / f"{name}.json"
    if not path.exists():
        OUT.mkdir(parents=True, exist_ok=True)
        write_json(path, measure())
    return json.loads(path.read_text())


def embedded_calls():
    """The run's calls, each with its seconds. It starts with the weights loaded and no prompt stored."""
    load_engine(TEXT_MODEL).complete(WARM_UP, 4, 512)
    calls = []

    def clock(event):
        if event.kind == "calling":
            calls.append({"started": time.process_time()})
        elif event.kind == "call":
            calls[-1] = event.data | {"seconds": time.process_time() - calls[-1]["started"]}

    with tempfile.TemporaryDirectory() as out:
        reflectrl.search("CartPole-v1", method="r2po", model="local", iterations=ITERATIONS, out=out, callback=clock)
    return calls


def plain_seconds(calls):
    """`generate` with its defaults, writing as many tokens after the same prompts."""
    engine = load_engine(TEXT_MODEL)
    network = load_pretrained(AutoModelForCausalLM, TEXT_MODEL).to(engine.network.device)

    def generate(request, length):
        ids = torch.tensor([engine.encode(request)[0]], device=network.device)
        started = time.process_time()
        network.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=length, max_new_tokens=length)
        return time.process_time() - started

    generate(WARM_UP, 4)
    return [generate(Request(call["messages"]), call["completion_tokens"]) for call in calls]


def main():
    torch.set_num_threads(1)  # so that other work on the machine barely moves the ratio
    calls = stored("embedded", embedded_calls)
    plain = stored("plain", lambda: plain_seconds(calls))
    print(f"{TEXT_MODEL}\n| call | prompt tokens | reply tokens | `generate`, s | embedded, s | ratio |")
    for call, seconds in zip(calls, plain, strict=True):
        sizes = f"{call['role']} | {call['prompt_tokens']} | {call['completion_tokens']}"
        print(f"| {sizes} | {seconds:.1f} | {call['seconds']:.1f} | {seconds / call['seconds']:.1f} |")
    ours = sum(call["seconds"] for call in calls)
    print(f"In all: {sum(plain):.1f} s against {ours:.1f} s, {sum(plain) / ours:.1f} times as fast.")


if __name__ == "__main__":
    main()
