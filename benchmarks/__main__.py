"""Run one benchmark and print its table: `python -m benchmarks NAME [FLAGS]`. Without a name, list them all.

A benchmark is a study file, or a module with a function `main`. Its flags are that function's parameters.
"""

import argparse
import ast
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, get_args, get_origin

from benchmarks.harness import HERE, print_study

BENCHMARKS = {
    "search": "search/compiled.toml",
    "search-awkward": "search/awkward.toml",
    "search-physics": "search/physics.toml",
    "search-unseen": "search/unseen.toml",
    "search-programs": "search/programs.toml",
    "ablation": "search/ablation.py",
    "auto-checks": "auto_checks.py",
    "against-deep-rl": "search/against_deep_rl.py",
    "papers": "papers/study.toml",
    "papers-evidence": "papers/evidence.toml",
    "plants": "plants/table.py",
    "generated": "generated/table.py",
    "blocks": "generated/blocks.py",
    "against-agent": "generated/against_agent.py",
    "margins": "plants/margins.py",
    "against-openevolve": "plants/against_openevolve.py",
    "small-model": "plants/small_model.py",
    "tuning": "plants/tuning.py",
    "exports": "plants/exports.py",
    "step-test": "step_test/table.py",
    "step-test-speed": "step_test/speed.py",
    "limits": "signoff/limits.py",
    "scenarios": "signoff/scenarios.py",
    "interval-coverage": "signoff/interval_coverage.py",
    "reward": "reward/quality.py",
    "reward-planted": "reward/planted.py",
    "reward-relays": "reward/relays.py",
    "reward-speed": "reward/speed.py",
    "against-d3rlpy": "reward/against_d3rlpy.py",
    "explore-demo": "explore/demo.toml",
    "explore-detour": "explore/detour.toml",
    "lerobot": "explore/lerobot_check.py",
    "train-demo": "finetuning/demo.toml",
    "train-pretrained": "finetuning/pretrained.py",
    "train-searcher": "finetuning/searcher.py",
    "train-speed": "finetuning/speed.py",
    "rollouts": "rollouts.py",
    "programs": "programs.py",
    "local-model": "local_model.py",
    "other-python": "other_python/run.py",
    "resilience": "resilience.py",
    "small-studies": "small_studies.py",
}


def describe(name: str) -> str:
    """Return a module's docstring, or the comment that opens a study file. Nothing is imported."""
    text = (HERE / BENCHMARKS[name]).read_text(encoding="utf-8")
    if BENCHMARKS[name].endswith(".py"):
        return ast.get_docstring(ast.parse(text))
    return "\n".join(line[2:] for line in text.partition("\n\n")[0].splitlines())


def load(name: str) -> Callable[..., Any]:
    """Return the function that runs the benchmark."""
    path = Path(BENCHMARKS[name])
    if path.suffix == ".toml":
        return partial(print_study, HERE / path)
    return importlib.import_module(".".join(["benchmarks", *path.with_suffix("").parts])).main


def parse(name: str, main: Callable[..., Any], arguments: Sequence[str]) -> dict[str, Any]:
    """Read one flag for each parameter of `main`. A `Sequence` takes several values, and a `Literal` only its own."""
    parser = argparse.ArgumentParser(
        f"python -m benchmarks {name}", description=describe(name), formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for key, parameter in inspect.signature(main).parameters.items():
        default, kind = HERE / "out" / name if key == "out" else parameter.default, parameter.annotation
        if kind is bool:
            parser.add_argument(f"--{key}", action="store_true")
            continue
        several = get_origin(kind) is Sequence
        kind = get_args(kind)[0] if several else kind
        values = {"choices": get_args(kind)} if get_args(kind) else {"type": kind}
        required = default is parameter.empty
        parser.add_argument(f"--{key}", nargs="*" if several else None, default=default, required=required, **values)
    flags = vars(parser.parse_args(arguments))
    return flags | ({"out": flags["out"].absolute()} if "out" in flags else {})


def run(name: str = "--help", *arguments: str) -> None:
    if name in BENCHMARKS:
        main = load(name)
        main(**parse(name, main, arguments))
        return
    listing = "\n".join(f"{each:20}{describe(each).splitlines()[0]}" for each in BENCHMARKS)
    if name not in ("-h", "--help"):
        sys.exit(f"There is no benchmark '{name}'. Choose one of these:\n\n{listing}")
    print(f"python -m benchmarks NAME [--help]\n\nA benchmark goes on from what its --out folder holds.\n\n{listing}")


if __name__ == "__main__":
    run(*sys.argv[1:])
