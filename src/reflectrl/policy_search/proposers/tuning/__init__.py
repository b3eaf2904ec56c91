"""The numerical side of the tuner. It sees constants and scores, and knows nothing of programs or episodes."""
