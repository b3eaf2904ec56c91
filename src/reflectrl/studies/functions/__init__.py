"""ProPS's numerical benchmark: a model against gradient methods on five test functions."""
