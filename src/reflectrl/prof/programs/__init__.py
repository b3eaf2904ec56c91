"""Reward programs: the accepted subset of Python, and running it on many transitions at once."""
