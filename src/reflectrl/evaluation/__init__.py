"""Scores finished policies on fresh seeds, for a search's held-out result and for `eval` and `compare`."""
