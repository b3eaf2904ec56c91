"""R2PO, ProPS and R2PO's six ablations, as settings of the loop in proposers/reflection.py."""

from dataclasses import dataclass
from typing import Literal

EvidenceMode = Literal["median", "mean", "three", "none"]


@dataclass(frozen=True)
class Variant:
    second_call: Literal["critic", "search", "informed search"] | None = None
    evidence: EvidenceMode = "none"  # `median` also brings the statistics and the revision rule
    always_revise: bool = False
    knows_task: bool = False  # whether the first call sees the description
    self_critique: bool = False

    @property
    def calls(self) -> int:
        """Model calls, and policies evaluated, in one iteration."""
        return 2 if self.second_call else 1


VARIANTS = {
    "r2po": Variant("critic", "median"),
    "rep-traj": Variant("critic", "mean"),
    "three-traj": Variant("critic", "three"),
    "always-critic": Variant("critic", "mean", always_revise=True),
    "critic-only": Variant(evidence="mean", knows_task=True, self_critique=True),
    "pure-search": Variant("search"),
    "actor-second-pass": Variant("informed search"),
    "props": Variant(),
    "props+": Variant(knows_task=True),
}
