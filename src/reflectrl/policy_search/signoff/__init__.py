"""Scoring a finished policy: on held-out seeds after a search, with `eval`, and against another with `compare`."""
