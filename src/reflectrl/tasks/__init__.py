"""A task is an environment plus the words that describe it."""
