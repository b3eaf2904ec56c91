"""The embedded model against transformers' plain `generate`, on the prompts of a short R2PO run on CartPole.

It prints CPU seconds on one thread.
"""

import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

import reflectrl
from benchmarks.harness import measured, print_table
from reflectrl.models.chat import Request
from reflectrl.models.inference import load_engine
from reflectrl.models.local import TEXT_MODEL, load_pretrained

ITERATIONS = 2
WARM_UP = Request([{"role": "user", "content": "Say hello."}])


def embedded_calls():
    """Return the run's calls, each with its seconds. It starts with the weights loaded and no prompt stored."""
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
    """Return the time that `generate`, with its defaults, takes to write as many tokens after the same prompts."""
    engine = load_engine(TEXT_MODEL)
    network = load_pretrained(AutoModelForCausalLM, TEXT_MODEL).to(engine.network.device)

    def generate(request, length):
        ids = torch.tensor([engine.encode(request)[0]], device=network.device)
        started = time.process_time()
        network.generate(ids, attention_mask=torch.ones_like(ids), min_new_tokens=length, max_new_tokens=length)
        return time.process_time() - started

    generate(WARM_UP, 4)
    return [generate(Request(call["messages"]), call["completion_tokens"]) for call in calls]


def main(out: Path) -> None:
    torch.set_num_threads(1)  # so that other work on the machine barely moves the ratio
    calls = measured(out / "embedded.json", embedded_calls)
    plain = measured(out / "plain.json", lambda: plain_seconds(calls))

    def row(call, seconds):
        times = seconds, call["seconds"], seconds / call["seconds"]
        return [call["role"], call["prompt_tokens"], call["completion_tokens"], *(f"{each:.1f}" for each in times)]

    header = ["call", "prompt tokens", "reply tokens", "`generate`, s", "embedded, s", "ratio"]
    print_table(header, map(row, calls, plain))
    ours = sum(call["seconds"] for call in calls)
    print(f"\n{TEXT_MODEL}: {sum(plain):.1f} s against {ours:.1f} s, {sum(plain) / ours:.1f} times as fast.")
