"""Scoring finished policies on fresh seeds: a search's held-out result, `eval` and `compare`."""
