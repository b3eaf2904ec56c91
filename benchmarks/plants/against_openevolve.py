"""OpenEvolve on the plants, with the description, calls and episodes that program search with a model gets.

OpenEvolve calls a server on this machine, which gives the replies kept for seeds 0 to 2. With --relay DIR, the server
writes DIR/PLANT-SEED/NNNN.prompt.md and waits for NNNN.reply.md. The scores go beside those of the benchmark `plants`,
in --scores, so run that first.
"""

import itertools
import json
import threading
from collections.abc import Callable, Sequence
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from benchmarks.harness import ROOT
from benchmarks.plants.scoring import HERE, controller, play, save_score, task_of
from benchmarks.plants.table import CONTROLS, MODEL_CALLS, MODEL_EPISODES, print_comparison
from reflectrl import InputError
from reflectrl.models.chat import Request
from reflectrl.models.relay import ENDED, Relay
from reflectrl.models.settings import ModelSettings
from reflectrl.policies.kinds import choose_form

EPISODES_EACH = MODEL_EPISODES // (MODEL_CALLS + 1)  # the first program is played too
FAILED = -1e9
A_DAY = 86_400
FIRST_PROGRAM = "# EVOLVE-BLOCK-START\ndef act(obs, memory):\n    return {idle}\n# EVOLVE-BLOCK-END\n"
EVALUATOR = """import sys
sys.path.insert(0, {root!r})
from benchmarks.plants.against_openevolve import score
def evaluate(file):
    return score({plant!r}, {seed}, file)
"""


def score(plant: str, seed: int, file: str) -> object:
    """Score a program for OpenEvolve. Every program of a run meets the same seeds."""
    from openevolve.evaluation_result import EvaluationResult

    try:
        returns = play(plant, controller(plant, Path(file)), range(1000 * seed, 1000 * seed + EPISODES_EACH))
    except InputError as error:
        return EvaluationResult({"combined_score": FAILED}, {"error": str(error)})
    return EvaluationResult(
        {"combined_score": returns.mean()}, {"returns": f"from {returns.min():.4g} to {returns.max():.4g}"}
    )


def briefing(plant: str) -> str:
    task = task_of(plant)
    facts, form = task.facts, choose_form(task.observation, task.action, "program")
    units = zip(
        (*facts.observation_names, *facts.action_names), (*facts.observation_units, *facts.action_units), strict=False
    )
    return (
        "You are a control engineer. Write a short controller for this plant, as a Python program.\n\n"
        f"{facts.description}\n\n"
        f"A step lasts {facts.step_seconds:g} s, and an episode at most {task.max_steps} steps.\n"
        f"{form.describe()}\nUnits: {', '.join(f'{name} in {unit}' for name, unit in units)}.\n\n"
        "In `act(obs, memory)`, obs is a flat array, and memory is a dict that is empty when an episode starts. Return "
        "a number or a flat list, which is clipped to the bounds; a discrete action is its number. Use plain Python, "
        "`math` and NumPy, in at most 25 lines, with no files or random numbers. The score is the mean return of "
        f"{EPISODES_EACH} episodes, and higher is better. There are {MODEL_CALLS} replies in all."
    )


def relayed(folder: Path) -> Callable[[Request], str]:
    folder.mkdir(parents=True, exist_ok=True)
    relay = Relay(str(folder), ModelSettings())
    return lambda request: relay.complete(request).text


def kept(plant: str, seed: int) -> Callable[[Request], str]:
    replies = iter(json.loads((HERE / "replies" / f"{plant}-openevolve-{seed}.json").read_text(encoding="utf-8")))
    return lambda _: next(replies)


def serve(answer: Callable[[Request], str]) -> HTTPServer:
    """Start a chat server on loopback, which answers one call at a time and no more than the budget."""
    numbers = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self) -> None:
            messages = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"]
            if (number := next(numbers)) > MODEL_CALLS:
                return self.send_error(400, "The calls are used up")
            text = answer(Request(tuple(messages), seed=number))
            body = json.dumps({"choices": [{"index": 0, "message": {"role": "assistant", "content": text}}]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


def evolve(plant: str, seed: int, port: int, folder: Path) -> Path:
    """Run OpenEvolve, and return the file of its best program."""
    from openevolve import run_evolution
    from openevolve.config import Config

    folder.mkdir(parents=True, exist_ok=True)
    first, evaluator, best = folder / "first.py", folder / "evaluator.py", folder / "best.py"
    idle = choose_form(task_of(plant).observation, task_of(plant).action).action_range.idle
    first.write_text(FIRST_PROGRAM.format(idle=idle.tolist()))
    evaluator.write_text(EVALUATOR.format(root=str(ROOT), plant=plant, seed=seed))
    server = {"api_base": f"http://127.0.0.1:{port}/v1", "api_key": "none", "timeout": A_DAY, "retries": 0}
    config = Config.from_dict({
        "random_seed": seed,
        "diff_based_evolution": False,
        "llm": server | {"models": [{"name": "relay"}]},
        "prompt": {"system_message": briefing(plant)},
        # Its defaults suit thousands of calls. With eight, it does best to build on its leader.
        "database": {"num_islands": 1, "exploration_ratio": 0.0, "exploitation_ratio": 1.0, "archive_size": 1},
        "evaluator": {"timeout": A_DAY, "max_retries": 0, "cascade_evaluation": False},
    })  # fmt: skip
    best.write_text(run_evolution(first, evaluator, config, MODEL_CALLS, str(folder), cleanup=False).best_code)
    return best


def main(
    out: Path,
    tasks: Sequence[str] = ("inventory", "reactor", "heater"),
    seeds: Sequence[int] = range(3),
    relay: str = "",
    scores: Path = HERE.parent / "out" / "plants",
) -> None:
    for seed, plant in itertools.product(seeds, tasks):
        name, score_file = f"{plant}-{seed}", scores / f"{plant}-openevolve-{seed}.json"
        if score_file.exists():
            continue
        with serve(relayed(Path(relay, name)) if relay else kept(plant, seed)) as server:
            best = evolve(plant, seed, server.server_port, out / name)
            server.shutdown()
        save_score(plant, controller(plant, best), score_file)
        if relay:
            Path(relay, name, ENDED).write_text("OpenEvolve has finished.\n")
    print_comparison(scores, "model", CONTROLS["model"])
