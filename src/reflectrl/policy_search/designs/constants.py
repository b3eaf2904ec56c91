"""The constants that several parts of the program search share.

A constant that is marked "(varied)", here or in another module, is a round value that no theory fixes.
`python -m benchmarks blocks` finds them by that mark, and measures what it costs to multiply or divide each by 1.5.
"""

RATIO = 3  # between the sizes that are tried, and between the stages of a race, as in Hyperband (Li et al., 2018)
PHASE = 0.1  # the share of the budget for a probing, a stage of a race, the tuning between, or simplifying (varied)
FEW_SEEDS, MANY_SEEDS = 3, 8  # the seeds of a quick comparison, and of a careful one (varied)
SMALL = 0.1  # the share of a quantity that hardly counts beside it (varied)
PRICE = 0.01  # the share of the cost that one more term must save (varied)
ITERATIONS = 6  # the most passes of an iterative fit (varied)
FEW_ACTUATORS = 3  # a limit of size: more loops than this get simpler designs, to save time
MADE_UP_STEPS = 200  # a limit of size, for an episode that stands in for probes


def ladder(likeliest: float, count: int, ratio: float = RATIO) -> list[float]:
    """Return sizes to try, lower and higher in turn, so that a small budget gets to those nearest the likeliest."""
    return [likeliest * ratio**power for power in sorted(range(-count, count), key=abs)[:count]]
