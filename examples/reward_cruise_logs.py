"""Write example logs for `reflectrl reward`: a car that should hold 25 m/s, under drivers of mixed skill.

python examples/reward_cruise_logs.py cruise
"""

import csv
import sys
from pathlib import Path

import numpy as np

TARGET_SPEED = 25.0
DESCRIPTION = """A car on a hilly road should reach 25 m/s quickly and then hold that speed, without wasting fuel.
speed_error is its speed less 25, in m/s. slope is the road's gradient. throttle runs from -1 (brake) to 1.
"""


def drive(gain: float, bias: float, shakiness: float, generator: np.random.Generator) -> list[list[float]]:
    error, rows = generator.uniform(-5, -4), []
    phase = generator.uniform(0, 2 * np.pi)
    for step in range(100):
        slope = 0.04 * np.sin(phase + step / 10)
        throttle = np.clip(0.25 + bias - gain * error + shakiness * generator.standard_normal(), -1, 1)
        following = error + 0.5 * (2 * throttle - 0.0008 * (TARGET_SPEED + error) ** 2 - 9.8 * slope)
        # The true reward is only there so that the run can say how well it did.
        rows.append([step, error, slope, throttle, -abs(following) - 0.1 * throttle**2])
        error = following
    return rows


def write(path: Path, episodes: list[list[list[float]]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["episode", "step", "speed_error", "slope", "throttle", "reward"])
        writer.writerows([number, *(f"{x:.5g}" for x in row)] for number, rows in enumerate(episodes) for row in rows)


def main(folder: Path) -> None:
    generator = np.random.default_rng(0)
    drivers = generator.uniform([0, -0.4, 0], [0.5, 0.4, 0.4], (100, 3))
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "logs.csv", [drive(*driver, generator) for driver in drivers])
    write(folder / "expert.csv", [drive(0.9, 0, 0.02, generator)])
    (folder / "task.md").write_text(DESCRIPTION)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
