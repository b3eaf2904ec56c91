"""R2PO, ProPS and the ablations: the model alone proposes, after a random warm-up."""

from reflectrl.policy_search.core.loop import Method
from reflectrl.policy_search.core.proposer import Context
from reflectrl.policy_search.core.selection import Selection
from reflectrl.policy_search.proposers.reflection import Reflection
from reflectrl.policy_search.variants import VARIANTS

REVISION = 2


def method(context: Context) -> Method:
    proposer, calls = Reflection(context), VARIANTS[context.settings.method].calls
    seeds = calls * context.settings.rollouts
    return Method([proposer], Selection, warm_up=proposer, calls=calls, seeds=seeds, stops_at_target=False)
