"""The compiled back end, which runs whole episodes, environment and policy together, as machine code."""
