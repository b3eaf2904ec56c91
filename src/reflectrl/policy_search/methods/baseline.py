"""`random`, `cma` and `ars`: one textbook optimiser each."""

from reflectrl.policy_search.core.loop import Method
from reflectrl.policy_search.core.proposer import Context
from reflectrl.policy_search.core.selection import Selection
from reflectrl.policy_search.proposers.baselines import ArsSearch, CmaSearch, PlainSearch, RandomSearch
from reflectrl.policy_search.spaces.projected import Coordinates

REVISION = 2
OPTIMISERS: dict[str, type[PlainSearch]] = {"random": RandomSearch, "cma": CmaSearch, "ars": ArsSearch}


def method(context: Context) -> Method:
    settings = context.settings
    optimiser = OPTIMISERS[settings.method]
    return Method([optimiser(context, Coordinates(context.form, settings.projection, settings.seed))], Selection)
