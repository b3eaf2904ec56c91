"""Tasks: an environment together with its spaces, limits, scenarios and the description that a model reads."""
