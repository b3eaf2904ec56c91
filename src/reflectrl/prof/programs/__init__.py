"""Reward programs: checking them, running them, tuning their constants, and drawing them from a grammar."""
