from dataclasses import replace

import pytest
from gymnasium import spaces

from reflectrl.policies.kinds import choose_form
from reflectrl.policy_search.spaces.whitened import Whitening
from reflectrl.tasks.spaces import Layout

CALM, WILD = {"mean": [0.0], "spread": [[1.0]]}, {"mean": [0.0], "spread": [[1e4]]}


@pytest.mark.parametrize(("failures_run_on", "low", "high"), [(True, 1, 2), (False, 70, 100)])
def test_failures_set_the_scale_only_where_they_are_cut_short(failures_run_on, low, high):
    line = spaces.Box(-1e3, 1e3)
    whitening = Whitening.of(choose_form(Layout.of(line, "observation"), Layout.of(line, "action")))
    whitening = replace(whitening, failures_run_on=failures_run_on)
    whitening = whitening.updated([WILD])
    for _ in range(40):
        whitening = whitening.following([CALM, CALM, WILD, WILD])
    assert low <= whitening.deviation[0] <= high
