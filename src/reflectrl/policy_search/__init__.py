"""The search for a small policy: one loop, and the methods that propose its candidates.

`job` sets a search up and `loop` runs it. A method is a list of proposers (`proposer`), chosen in `methods` or given by
the user (`own_method`). `evaluator` plays their candidates, `objective` ranks them, and `selection` decides which one
leads and which one is returned.
"""
