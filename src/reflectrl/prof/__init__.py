"""Reward code from logs without rewards: PROF, its baselines and offline learners."""
