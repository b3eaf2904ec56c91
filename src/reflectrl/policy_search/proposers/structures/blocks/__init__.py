"""The building blocks. A command is a bias plus a gain times each of its blocks.

Adding a block takes a class here and a line in growth.py.
"""

from reflectrl.policy_search.proposers.structures.blocks.base import Block
from reflectrl.policy_search.proposers.structures.blocks.linear import (
    Delayed,
    Deviation,
    Integral,
    Level,
    Pending,
    Rate,
    Recent,
)
from reflectrl.policy_search.proposers.structures.blocks.nonlinear import Latch, Limited, Override, Product, Threshold
from reflectrl.policy_search.proposers.structures.blocks.periodic import Resonance, Wave, Window

__all__ = [
    "Block",
    "Delayed",
    "Deviation",
    "Integral",
    "Latch",
    "Level",
    "Limited",
    "Override",
    "Pending",
    "Product",
    "Rate",
    "Recent",
    "Resonance",
    "Threshold",
    "Wave",
    "Window",
]
