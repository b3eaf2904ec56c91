"""R2PO, ProPS and the ablations: the model alone proposes, after a random warm-up."""

from reflectrl.policy_search.llm.reflection import Reflection
from reflectrl.policy_search.loop import Method
from reflectrl.policy_search.proposer import Context
from reflectrl.policy_search.selection import Selection
from reflectrl.policy_search.settings import VARIANTS
from reflectrl.policy_search.warm_start import OPENING_SEEDS

REVISION = 2


def method(context: Context) -> Method:
    proposer, calls = Reflection(context), VARIANTS[context.settings.method].calls
    seeds = calls * context.settings.rollouts
    if context.earlier and not context.settings.episodes:
        # A new stage scores its starts again, which must not cost the run any of its iterations.
        left = (context.standing.plan.iterations or 0) - context.standing.iteration
        context.standing.make_room(OPENING_SEEDS * len(context.starts) + left * seeds)
    return Method([proposer], Selection, warm_up=proposer, calls=calls, seeds=seeds, stops_at_target=False)
