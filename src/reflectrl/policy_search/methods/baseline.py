"""`random`, `cma` and `ars`: one textbook optimiser each."""

from reflectrl.policy_search.loop import Method
from reflectrl.policy_search.numeric.baselines import ArsSearch, CmaSearch, PlainSearch, RandomSearch
from reflectrl.policy_search.numeric.coordinates import Coordinates
from reflectrl.policy_search.proposer import Context
from reflectrl.policy_search.selection import Selection

REVISION = 2
OPTIMISERS: dict[str, type[PlainSearch]] = {"random": RandomSearch, "cma": CmaSearch, "ars": ArsSearch}


def method(context: Context) -> Method:
    settings = context.settings
    optimiser = OPTIMISERS[settings.method]
    return Method([optimiser(context, Coordinates(context.form, settings.projection, settings.seed))], Selection)
