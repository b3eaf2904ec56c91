"""R2PO's measures of salience bias (Abu Hara et al., arXiv 2605.08315), read from a search's journal."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflectrl.models.replies import strip_thoughts
from reflectrl.runs.journal import Entry


@dataclass(frozen=True)
class Revision:
    evidence_mode: str
    regressed: bool
    salient: bool  # a regression after an outlier, where the critic wrote "worst"
    changes: list[float]  # the size of each edited parameter's change; NaN in a table, whose actions have no size


def has_outlier(returns: Any) -> bool:
    return len(returns) > 0 and bool(np.min(returns) < np.median(returns))


def regressed(proposal: float, revision: float | None) -> bool:
    """A revision that made the simulation fail has no mean, and is a regression."""
    return revision is None or revision < proposal


def read_revisions(entries: Iterable[Entry]) -> list[Revision]:
    candidates, words, revisions = {}, "", []
    for entry in entries:
        kind, data = entry["kind"], entry["data"]
        if kind == "candidate":
            candidates[data["id"]] = data
        elif kind == "call" and data["role"] == "critic":
            words = strip_thoughts(data["text"])
        elif kind == "iteration" and data.get("revision") is not None and data["evidence_mode"] != "none":
            proposal, revision = candidates[data["proposal"]], candidates[data["revision"]]
            worse = regressed(proposal["mean"], revision["mean"])
            salient = worse and has_outlier(data["proposal_returns"]) and "worst" in words.lower()
            sizes = np.abs(np.subtract(revision["policy"]["params"], proposal["policy"]["params"]))
            changes = sizes[sizes > 0] * (np.nan if proposal["policy"]["kind"] == "table" else 1)
            revisions.append(Revision(data["evidence_mode"], worse, salient, changes.tolist()))
    return revisions
